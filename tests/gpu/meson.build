# Each program is linked twice: against the CUDA runtime, and against the simulated GPU. There the stand-ins come
# first, so that the linker takes nothing of the runtime, nor of the kernels that nvcc built.
gpu_checks = static_library('gpu_checks', 'collectives.c', 'kernels.c', 'main.c', 'training.c', link_with: support,
                            dependencies: [internal, cmocka], build_by_default: false)
programs += executable('gpu-checks', custom_target(input: 'toy_kernel.cu', kwargs: nvcc_object, command: [nvcc_command, '--fmad=false']),
           link_whole: gpu_checks, dependencies: [internal, cmocka], build_by_default: false)

add_languages('cpp', native: false)
cxx = meson.get_compiler('cpp').cmd_array()
simulated_kernels = {}
foreach name, source : {'runtime': '../../gpu/kernels.cu', 'attention': '../../trainer/cuda/attention.cu',
                        'layers': '../../trainer/cuda/layers.cu', 'toy': 'toy_kernel.cu',
                        'example': '../../examples/regression.cu'}
  simulated_kernels += {name: custom_target(
    input: source, output: name + '.sim.o', depfile: name + '.sim.d', build_by_default: false,
    command: [cxx, '-x', 'c++', '-std=c++17', '-O2', '-fPIC', '-ffp-contract=off', '-fno-strict-aliasing', '-c', '@INPUT@',
              '-o', '@OUTPUT@', '-MD', '-MF', '@DEPFILE@', '-I@SOURCE_ROOT@', '-I@SOURCE_ROOT@/include',
              '-I@CURRENT_SOURCE_DIR@/sim/include', toolkit_headers, '-include', 'tests/gpu/sim/device_code.hpp'])}
endforeach
simulator = static_library('simulator', 'sim/cublas.cpp', 'sim/framework.cpp', 'sim/kernels.cpp',
                           'sim/launch_order.cpp', 'sim/machine.cpp', 'sim/memory.cpp', 'sim/nccl.cpp', 'sim/races.cpp',
                           'sim/streams.cpp', 'sim/wire.cpp', simulated_kernels['runtime'],
                           cpp_args: ['-std=c++17', '-Wno-missing-field-initializers', toolkit_headers],
                           include_directories: includes, build_by_default: false)
simulated = {'export_dynamic': true, 'build_by_default': false}
noted_kernels = ['-Wl,--wrap=launch_toy_gradient']
foreach name : ['convert', 'take_columns', 'sum', 'update', 'encode', 'decode', 'collect', 'judge', 'copy_matrix']
  noted_kernels += '-Wl,--wrap=zc_cuda_' + name
endforeach
simulated_programs = [
  executable('gpu-checks-sim', 'sim/kernel_uses.cpp', simulated_kernels['toy'], link_whole: [simulator, gpu_checks],
             cpp_args: ['-std=c++17', toolkit_headers], link_args: noted_kernels,
             dependencies: [internal, cmocka], kwargs: simulated),
  executable('example-sim', simulated_kernels['example'], link_whole: simulator, dependencies: internal, kwargs: simulated),
]
if has_command
  programs += executable('gpu-speed', '../../bench/gpu_speed.c', dependencies: trainer, build_by_default: false)
  trainer_kernels = [simulated_kernels['attention'], simulated_kernels['layers']]
  simulated_programs += [
    executable('zerocast-sim', trainer_kernels, link_whole: [simulator, command_library], dependencies: trainer,
               kwargs: simulated),
    executable('gpu-speed-sim', '../../bench/gpu_speed.c', trainer_kernels, link_whole: simulator,
               dependencies: trainer, kwargs: simulated),
    executable('gpt2-probe-sim', '../programs/gpt2_probe.c', trainer_kernels, link_whole: simulator,
               dependencies: trainer, kwargs: simulated),
  ]
endif
programs += simulated_programs
# The library for the PyTorch package. Nothing in it calls the public functions, so the linker is told of them.
public_names = []
foreach line : fs.read('../../include/zerocast.h').split('\n')
  if line.startswith('ZC_API ')
    public_names += '-Wl,--undefined=' + line.split('(')[0].split(' ')[-1].strip('*')
  endif
endforeach
programs += shared_module('zerocast-sim', link_whole: simulator, dependencies: internal, build_by_default: false,
                          link_args: public_names)
