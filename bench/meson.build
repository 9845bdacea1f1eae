# `./dev bench` builds these; the tests need only the simulation and the cluster model.
programs = [executable('floor', 'floor.c', dependencies: [math, dependency('threads')], build_by_default: false,
                       c_args: cc.get_supported_arguments('-march=native', '-ffast-math', '-ffp-contract=fast'))]
foreach name : ['growth', 'kernel_speed', 'pipeline_idle', 'swap_speed']
  programs += executable(name.replace('_', '-'), name + '.c', dependencies: internal, build_by_default: false)
endforeach
if mpi.found()
  programs += executable('collective-speed', 'collective_speed.c', dependencies: [internal, mpi],
                         build_by_default: false)
endif
programs += executable('simulation', 'simulation.c', dependencies: internal)
if has_cuda and not for_wheel
  subdir('cluster_model')
endif
alias_target('bench-programs', programs)
