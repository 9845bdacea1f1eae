# Finds the CUDA toolkit, and decides how nvcc is called. Of the toolkit, a build needs only nvcc and the runtime.
cuda_home = run_command('printenv', 'CUDA_HOME', check: false).stdout().strip()
nvcc = find_program(cuda_home != '' ? [cuda_home / 'bin/nvcc'] : [], 'nvcc', '/usr/local/cuda/bin/nvcc',
                    required: false)
why_no_cuda = ''
if get_option('cuda').disabled()
  why_no_cuda = 'the option cuda was disabled'
elif not nvcc.found()
  why_no_cuda = 'no nvcc was found'
else
  words = run_command(nvcc, '--version', check: false).stdout().split('release ')
  nvcc_version = words.length() > 1 ? words[1].split(',')[0] : ''
  if nvcc_version == '' or nvcc_version.version_compare('< 12.0')
    why_no_cuda = nvcc_version == '' ? 'its nvcc did not run' : 'its nvcc was ' + nvcc_version
  endif
endif
if why_no_cuda != '' and get_option('cuda').enabled()
  error('Zerocast cannot be built with CUDA, as @0@; set CUDA_HOME to a toolkit of 12.0 or later'.format(why_no_cuda))
endif
has_cuda = why_no_cuda == ''

if not has_cuda
  cuda_flags = ['-DZC_WHY_NO_CUDA="@0@"'.format(why_no_cuda)]
  if get_option('cuda').auto()
    notice = 'Zerocast is being built WITHOUT CUDA, for CPUs only: @0@. '.format(why_no_cuda)
    notice += 'For GPUs, set CUDA_HOME to a CUDA toolkit of 12.0 or later, and build again.'
    warning(notice)
    # pip hides the output of a build that succeeds, so the notice also goes straight to the terminal, if there is one.
    if for_wheel
      run_command('sh', '-c', 'printf "\\n%s\\n" "$0" >/dev/tty', notice, check: false)
    endif
  endif
  subdir_done()
endif

# Each nvcc refuses a g++ that is newer than itself, and an older one is often installed beside the default.
probe = [nvcc, '-E', '-x', 'cu', '/dev/null', '-o', '/dev/null']
host_compiler = []
trial = run_command(probe, check: false)
refusal = trial.stderr().strip()
foreach version : [14, 13, 12, 11, 10]
  if trial.returncode() != 0
    host_compiler = ['-ccbin', 'g++-@0@'.format(version)]
    trial = run_command(probe, host_compiler, check: false)
  endif
endforeach
if trial.returncode() != 0
  error(('@0@ cannot compile here. Install a g++ that CUDA @1@ supports, set CUDA_HOME to another toolkit, or build '
         + 'for CPUs with -Dcuda=disabled. It said:\n@2@').format(nvcc.full_path(), nvcc_version, refusal))
endif

# NVIDIA, conda, pip and Debian each lay the toolkit out in their own way, but nvcc knows where its parts are.
toolkit_headers = []
toolkit_libraries = []
foreach line : run_command(probe, host_compiler, '--dryrun', check: true).stderr().split('\n')
  if line.startswith('#$ TOP=')
    toolkit_libraries += line.substring(7) / 'lib'
  elif line.startswith('#$ INCLUDES=') or line.startswith('#$ LIBRARIES=')
    foreach word : line.contains('"') ? line.split('"') : line.replace('=', ' ').split()
      if word.startswith('-I') and word != '-I/usr/include'
        toolkit_headers += ['-isystem', word.substring(2)]
      elif word.startswith('-L')
        toolkit_libraries += word.substring(2)
      endif
    endforeach
  endif
endforeach
# The static runtime loads the driver only when asked, so one build starts on a machine that has none.
cudart = cc.find_library('cudart_static', dirs: toolkit_libraries, static: true)

# Machine code for x.0 runs on every x.y, so one architecture of each generation from Ampere on covers them all.
# PTX cannot stand in for it: a driver compiles only the PTX of toolkits that are no newer than itself.
known_codes = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
architectures = get_option('gpu_architectures')
if architectures.length() == 0
  foreach generation : range(8, 20)
    if 'sm_@0@0'.format(generation) in known_codes
      architectures += '@0@0'.format(generation)
    endif
  endforeach
endif
gencodes = []
foreach number : architectures
  if 'sm_' + number not in known_codes or number.to_int() < 80
    error('gpu_architectures has @0@; it takes numbers from 80 on that `nvcc --list-gpu-code` shows'.format(number))
  endif
  # The PTX is for GPUs that come after this toolkit.
  codes = gencodes.length() == 0 ? '[sm_@0@,compute_@0@]' : 'sm_@0@'
  gencodes += ('-gencode=arch=compute_@0@,code=' + codes).format(number)
endforeach

# Drivers before 550 cannot read the newer kinds of compressed device code.
nvcc_command = [nvcc, host_compiler, '-c', '@INPUT@', '-o', '@OUTPUT@', '-MD', '-MF', '@DEPFILE@', '-O3', '-std=c++17',
                '-I@SOURCE_ROOT@', '-I@SOURCE_ROOT@/include', '--threads=2', '--no-compress', gencodes,
                '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
                get_option('werror') ? '-Werror=all-warnings' : []]
nvcc_object = {'output': '@BASENAME@.cu.o', 'depfile': '@BASENAME@.cu.d'}
cuda_flags = ['-DZC_CUDA_ARCHITECTURES="sm_@0@"'.format(', sm_'.join(architectures))]
message('CUDA @0@, for sm_@1@'.format(nvcc_version, ', sm_'.join(architectures)))
