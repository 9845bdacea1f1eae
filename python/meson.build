# The binding keeps to Python's stable ABI, so the headers of any version build it for all from 3.10 on.
if for_wheel
  python = import('python').find_installation(pure: false)
  python_headers = python.dependency(include_type: 'system')
  package = python.get_install_dir() / 'zerocast'
  # The command starts from a copy outside the package, since importing the package imports PyTorch.
  install_data('zerocast/command.py', install_dir: python.get_install_dir(), rename: '_zerocast_command.py')
  install_subdir('zerocast', install_dir: package, strip_directory: true, exclude_directories: '__pycache__')
  shared_module('zerocast-core', link_whole: libzerocast.get_static_lib(), dependencies: libraries,
                link_args: '-Wl,--exclude-libs,libcudart_static.a', install: true, install_dir: package)
else
  python_headers = dependency('python3', method: 'pkg-config', version: '>= 3.10', include_type: 'system', required: false)
endif
if python_headers.found()
  shared_module('_binding', 'binding/callbacks.c', 'binding/library.c', 'binding/module.c', 'binding/structs.c',
                'binding/values.c', name_prefix: '', name_suffix: 'abi3.so', c_args: '-DPy_LIMITED_API=0x030A0000',
                dependencies: [python_headers.partial_dependency(compile_args: true, includes: true), dependency('dl')],
                include_directories: includes, gnu_symbol_visibility: 'hidden',
                install: for_wheel, install_dir: for_wheel ? package : '')
endif
