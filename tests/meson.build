support = static_library('support', 'support/bad_disk.c', 'support/job.c', 'support/kernel_twins.c', 'support/mesh_toy.c', 'support/matrices.c', 'support/muon_twin.c', 'support/reference.c',
                         'support/toy.c', 'support/toy_layers.c', 'support/toy_views.c', 'support/whole_twins.c',
                         'fuzz/checks.c', dependencies: [internal, cmocka], build_by_default: false)
programs = []
foreach suite : ['actors', 'api', 'checkpoint', 'checkpoint_folder', 'config', 'device', 'fabric', 'mesh', 'misuse', 'offload', 'optimizers', 'pipeline', 'recovery', 'schedules', 'sequencer', 'supervisor', 'training', 'transport',
                 'view_change', 'weights', 'whole']
  programs += executable(suite, 'c' / suite + '.c', link_with: support,
                         c_args: '-DSTORED="@0@"'.format(meson.current_source_dir() / 'stored'), dependencies: [internal, cmocka],
                         build_by_default: false)
endforeach
if has_command
  programs += executable('trainer', 'c/trainer.c', link_with: support, dependencies: [trainer, cmocka],
                         build_by_default: false)
  foreach name : ['gpt2', 'memory']
    programs += executable(name + '-probe', 'programs' / name + '_probe.c', dependencies: trainer,
                           build_by_default: false)
  endforeach
endif
programs += executable('saver', 'programs/saver.c', dependencies: internal, build_by_default: false)
programs += executable('best-kernels', 'programs/best_kernels.c', link_with: support, dependencies: internal,
                       build_by_default: false)
programs += shared_module('jitter', 'programs/jitter.c', dependencies: internal.partial_dependency(includes: true),
                          override_options: 'b_sanitize=none', build_by_default: false)
programs += shared_module('forgetful-disk', 'programs/forgetful_disk.c', 
                          override_options: 'b_sanitize=none', build_by_default: false)
programs += shared_module('dying-disk', 'programs/dying_disk.c', override_options: 'b_sanitize=none', build_by_default: false)
foreach name, found : get_option('b_sanitize') == 'none' ? mpis : {}
  programs += executable(name + '-host', 'programs/mpi_caller.c', link_with: support,
                         dependencies: [internal, cmocka, found], build_by_default: false)
endforeach
if has_cuda
  subdir('gpu')
endif
alias_target('test-programs', programs)

foreach name, check : {'config': 'config_reader_holds', 'message': 'message_decoder_holds',
                       'manifest': 'manifest_reader_holds', 'safetensors': 'safetensors_reader_holds'}
  executable('fuzz-' + name, 'fuzz/target.c', c_args: '-DFUZZ_CHECK=' + check, link_args: '-fsanitize=fuzzer',
             link_with: support, dependencies: internal, build_by_default: false)
endforeach
