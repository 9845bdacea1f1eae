project('zerocast', 'c', version: '0.1.0', license: 'Apache-2.0', meson_version: '>= 1.0',
        default_options: ['c_std=c11', 'warning_level=2', 'optimization=3', 'debug=true'])

cc = meson.get_compiler('c')
fs = import('fs')
for_wheel = get_option('wheel')
# Contracted multiply-adds would make vector and plain code round differently.
add_project_arguments('-D_GNU_SOURCE', '-DZC_VERSION="@0@"'.format(meson.project_version()),
                      '-ffp-contract=off', '-fno-math-errno', '-Wshadow', '-Wvla', '-Wstrict-prototypes',
                      '-Wmissing-prototypes', '-Wno-missing-field-initializers',
                      cc.get_supported_arguments('-Wno-format-truncation'), language: 'c')
includes = include_directories('.', 'include')
math = cc.find_library('m')
cc.check_header('xxhash.h', required: true)
libraries = [dependency('libzmq', include_type: 'system'), dependency('msgpack-c', 'msgpack'),
             dependency('liburing'), dependency('jansson'), dependency('libsodium'), dependency('libutf8proc'),
             dependency('libisal'), dependency('threads'), dependency('dl'), math]

presets = ''
foreach name : ['zero1', 'zero2', 'zero3', 'fp16', 'bf16', 'cpu-offload', 'nvme-offload', 'fsdp', 'fsdp-mixed',
                'pipeline', 'rlhf-train', 'rlhf-eval']
  text = fs.read('conf/presets' / name + '.json').replace('"', '\\"').replace('\n', '\\n')
  presets += '{"@0@", "@1@"}, '.format(name, text)
endforeach

instruction_sets = {
  'x86_64': {'avx2': ['-mavx2', '-mf16c'], 'avx512': ['-mavx512f', '-mavx512bw', '-mavx512vl']},
  'aarch64': {'neon': []},
}
kernels = []
foreach name, flags : instruction_sets.get(host_machine.cpu_family(), {})
  kernels += static_library('kernels_' + name, 'cpu/kernels_vector.c', c_args: flags,
                            include_directories: includes, gnu_symbol_visibility: 'hidden')
endforeach

library_sources = files(
  'base/cgroup.c', 'base/fault.c', 'base/fence.c', 'base/launcher.c', 'base/library.c', 'base/machine.c', 'base/printable.c',
  'base/queue.c', 'base/status.c', 'base/text.c',
  'conf/batch.c', 'conf/config.c', 'conf/convert.c', 'conf/dialects.c', 'conf/draft.c', 'conf/encoding.c', 'conf/mesh.c',
  'conf/hjson.c', 'conf/key_lookup.c', 'conf/keys.c', 'conf/read.c', 'conf/resolve.c', 'conf/rules.c', 'conf/write.c',
  'plan/placements.c', 'plan/assignments.c', 'plan/reductions.c', 'plan/slicing.c', 'plan/tiers.c',
  'plan/images.c', 'plan/layout.c', 'plan/memory.c', 'plan/model.c', 'plan/pipeline/check.c', 'plan/pipeline/lists.c',
  'plan/pipeline/order.c', 'plan/pipeline/recompute.c', 'plan/pipeline/split.c', 'plan/schedule.c', 'plan/traffic.c',
  'cpu/codecs.c', 'cpu/device.c', 'cpu/kernels_plain.c', 'cpu/products.c', 'cpu/stream.c', 'cpu/team.c',
  'transport/address.c', 'transport/cluster/collectives.c', 'transport/cluster/session.c', 'transport/p2p.c', 'transport/reduce.c',
  'transport/channel.c', 'transport/guard.c', 'transport/message.c', 'transport/pack.c', 'transport/shm/board.c', 'transport/shm/collectives.c',
  'transport/idle.c', 'transport/link.c', 'transport/listener.c', 'transport/relay.c',
  'transport/shm/region.c', 'transport/shm/shm.c', 'transport/shm/transfers.c',
  'storage/checkpoint/claims.c', 'storage/checkpoint/commit.c',
  'storage/checkpoint/folder.c', 'storage/checkpoint/manifest.c', 'storage/checkpoint/reader.c', 'storage/disk_ring.c',
  'storage/disk_threads.c', 'storage/files.c', 'storage/mover.c', 'storage/safetensors.c', 'storage/series.c', 'storage/volume.c',
  'actors/directory.c', 'actors/grad_bucketer/exchange.c', 'actors/grad_bucketer/grad_bucketer.c', 'actors/loop.c', 'actors/mailbox.c',
  'actors/monitor/server.c', 'actors/monitor/gauges.c', 'actors/monitor/monitor.c', 'actors/monitor/report.c',
  'actors/optimizer/newton_schulz.c', 'actors/optimizer/rounds.c',
  'actors/optimizer/optimizer.c', 'actors/optimizer/pass.c', 'actors/optimizer/progress.c', 'actors/optimizer/rules.c',
  'actors/param_owner/gather.c', 'actors/param_owner/param_owner.c', 'actors/param_owner/pool.c',
  'actors/param_owner/trace.c', 'actors/pipeline_stage.c', 'actors/sequencer/paths.c', 'actors/sequencer/schedule.c',
  'actors/sequencer/sequencer.c', 'actors/sequencer/vote.c', 'actors/supervisor/inboxes.c',
  'actors/supervisor/inquiry.c', 'actors/supervisor/nodes.c', 'actors/supervisor/rendezvous.c',
  'actors/supervisor/membership.c', 'actors/supervisor/supervisor.c', 'actors/swapper/channel.c',
  'actors/swapper/disk_lanes.c', 'actors/swapper/offload.c', 'actors/swapper/save.c', 'actors/swapper/swapper.c',
  'actors/swapper/snapshot.c', 'actors/recovery/agent.c', 'actors/recovery/briefing.c', 'actors/recovery/view.c', 'actors/recovery/view_change.c',
  'engine/recovery/generation.c', 'engine/recovery/membership.c', 'engine/recovery/recover.c',
  'engine/recovery/restore.c', 'engine/recovery/snapshots.c',
  'engine/arenas.c', 'engine/buffers.c', 'engine/checkpoint/load.c', 'engine/checkpoint/residuals.c',
  'engine/checkpoint/save.c', 'engine/checkpoint/save_layout.c', 'engine/counts.c', 'engine/disks.c', 'engine/lifecycle.c',
  'engine/figures.c', 'engine/filling.c', 'engine/gradients.c', 'engine/groups.c', 'engine/layers/batch.c',
  'engine/layers/flows.c', 'engine/layers/passes.c', 'engine/layers/pool.c', 'engine/layers/runner.c', 'engine/meter.c',
  'engine/offload.c', 'engine/owned.c', 'engine/records.c', 'engine/same_plan.c', 'engine/step.c', 'engine/tensors.c',
  'engine/trace_file.c', 'engine/units.c', 'engine/whole/access.c', 'engine/whole/read.c', 'engine/whole/write.c',
  'engine/world/agreement.c', 'engine/world/backend.c', 'engine/world/call_names.c', 'engine/world/calls.c',
  'engine/world/collectives.c', 'engine/world/join.c', 'engine/world/mesh.c', 'engine/world/network.c', 'engine/world/place.c',
)

# These libraries are loaded at run time, so a build takes only their headers.
has_libfabric = cc.has_header('rdma/fabric.h', required: get_option('libfabric'))
if has_libfabric
  library_sources += files('transport/fabric/connect.c', 'transport/fabric/library.c', 'transport/fabric/p2p.c')
else
  library_sources += files('transport/fabric/absent.c')
endif
mpi_builds = []
mpi_flags = []
mpis = {}
foreach name, package : {'open_mpi': 'ompi-c', 'mpich': 'mpich'}
  found = dependency(package, required: get_option(name), include_type: 'system')
  if found.found()
    mpis += {name: found}
    mpi_flags += '-DZC_HAS_' + name.to_upper()
    mpi_builds += static_library(name, 'transport/mpi/p2p.c', c_args: '-DZC_MPI_BUILD=zc_' + name,
                                 dependencies: found.partial_dependency(compile_args: true, includes: true),
                                 include_directories: includes, gnu_symbol_visibility: 'hidden')
  endif
endforeach
library_sources += files('transport/mpi/open.c')

# What finds the driver and NCCL needs no toolkit, so any build can say what a machine has.
library_sources += files('gpu/cublaslt.c', 'gpu/survey.c', 'transport/nccl/library.c')
subdir('gpu')
if has_cuda
  libraries += [declare_dependency(compile_args: toolkit_headers), cudart, cc.find_library('rt')]
  library_sources += files('gpu/device.c', 'gpu/driver.c', 'gpu/products.c', 'gpu/spans.c', 'gpu/stream.c', 'gpu/work.c',
                           'transport/nccl/collectives.c', 'transport/nccl/session.c', 'transport/nccl/window.c')
  # A register that some other nvcc spills must not fail a user's installation.
  spills = '-Xptxas=-warn-spills' + (get_option('werror') ? ',-Werror' : '')
  library_sources += custom_target(input: 'gpu/kernels.cu', kwargs: nvcc_object,
                                   command: [nvcc_command, '--fmad=false', spills])
else
  library_sources += files('engine/world/without_cuda.c')
endif

libzerocast = both_libraries(
  'zerocast', library_sources,
  configure_file(input: 'conf/presets.c.in', output: 'presets.c', configuration: {'PRESETS': presets}),
  c_args: [mpi_flags, cuda_flags], link_whole: [kernels, mpi_builds], include_directories: includes, dependencies: libraries,
  link_args: '-Wl,--exclude-libs,libcudart_static.a',
  gnu_symbol_visibility: 'hidden', version: meson.project_version(), install: not for_wheel)
subdir('python')
if not for_wheel
  install_headers('include/zerocast.h')
  import('pkgconfig').generate(libzerocast, description: 'Sharded training state for trainers written in C')
endif

public = declare_dependency(link_with: libzerocast.get_shared_lib(), include_directories: 'include')
internal = declare_dependency(link_with: libzerocast.get_static_lib(), include_directories: includes,
                              dependencies: libraries)

executable('example-regression', 'examples/regression.c', dependencies: public)
executable('example-pipeline', 'examples/pipeline.c', dependencies: public)
executable('example-tensor-parallel', 'examples/tensor_parallel.c', dependencies: [public, cc.find_library('m')])
executable('example-monitor', 'examples/monitor.c', dependencies: libraries)
if has_cuda and not for_wheel
  executable('example-regression-cuda',
             custom_target(input: 'examples/regression.cu', kwargs: nvcc_object, command: nvcc_command),
             dependencies: [public, libraries])
endif
executable('config-page', 'docs/config_page.c', dependencies: internal)
mpi = mpis.get('open_mpi', dependency('', required: false))
if not for_wheel
  subdir('bench')
endif

onednn = cc.find_library('dnnl', has_headers: 'oneapi/dnnl/dnnl.h', required: get_option('command'))
openmp = dependency('openmp', required: get_option('command'))
curses = dependency('ncursesw', include_type: 'system', required: get_option('command'))
has_command = onednn.found() and openmp.found() and curses.found()
if has_command
  trainer_sources = files(
    'trainer/event_log.c', 'trainer/pretrained.c', 'trainer/saving.c',
    'trainer/corpus.c', 'trainer/gpt2.c', 'trainer/layers.c', 'trainer/cpu/memory.c', 'trainer/progress.c', 'trainer/sample.c', 'trainer/shape.c', 'trainer/train.c',
    'trainer/cpu/attention.c', 'trainer/cpu/gpt2.c', 'trainer/cpu/products.c', 'trainer/cpu/rows.c',
    'trainer/cpu/tiles.c')
  if has_cuda
    trainer_sources += files('trainer/cuda/gpt2.c', 'trainer/cuda/memory.c', 'trainer/cuda/products.c')
    foreach source : ['trainer/cuda/attention.cu', 'trainer/cuda/layers.cu']
      trainer_sources += custom_target(input: source, kwargs: nvcc_object, command: nvcc_command)
    endforeach
  endif
  trainer_library = static_library('trainer', trainer_sources, dependencies: [internal, onednn, openmp],
                                   c_args: ['-fno-trapping-math', has_cuda ? '-DZC_HAS_CUDA' : []])
  trainer = declare_dependency(link_with: trainer_library, dependencies: [internal, onednn, openmp])
  command_library = static_library(
    'command', 'cli/checkpoint/command.c', 'cli/checkpoint/contents.c', 'cli/checkpoint/export.c',
    'cli/checkpoint/names.c',
    'cli/flags.c', 'cli/launch.c', 'cli/main.c', 'cli/ranks.c', 'cli/run.c', 'cli/train.c', 'cli/train_outputs.c',
    'cli/losses.c', 'cli/witness.c',
    'cli/doctor/command.c', 'cli/doctor/findings.c', 'cli/doctor/gpus.c', 'cli/doctor/limits.c',
    'cli/plan/activations.c', 'cli/plan/advice.c', 'cli/plan/command.c', 'cli/plan/exchanges.c', 'cli/plan/forecast.c',
    'cli/plan/hardware.c', 'cli/plan/models.c', 'cli/plan/report.c', 'cli/plan/report_json.c', 'cli/plan/stages.c',
    'cli/plan/step_time.c', 'cli/plan/transformer.c', 'cli/plan/weights.c',
    'cli/top/command.c', 'cli/top/feed.c', 'cli/top/view.c', dependencies: [trainer, curses],
    c_args: [mpi_flags, has_libfabric ? '-DZC_HAS_LIBFABRIC' : []])
  executable('zerocast', link_whole: command_library, dependencies: trainer, install: true,
             install_dir: for_wheel ? package / 'bin' : get_option('bindir'))
endif

cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  # The simulated GPU is written against NVIDIA's own headers, so that it checks our declarations of their libraries.
  if has_cuda and not (cc.has_header_symbol('nccl.h', 'NCCL_CTA_POLICY_ZERO', args: toolkit_headers)
                       and cc.has_header('cublasLt.h', args: toolkit_headers))
    message('The tests of the GPU code are left out, because they need cublasLt.h, and the nccl.h of 2.28 or later')
    has_cuda = false
  endif
  subdir('tests')
endif
