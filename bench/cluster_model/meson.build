# The runtime is linked as it is. The model defines CUDA's, NCCL's and ZeroMQ's functions, so that the linker takes
# nothing of those libraries, and --wrap gives it the calls that are listed here.
add_languages('cpp', native: false)
wraps = []
foreach name : ['clock_gettime', 'nanosleep', 'usleep', 'sched_yield', 'gethostname', 'memcpy', 'memset',
                'pthread_create', 'pthread_join', 'pthread_setname_np', 'pthread_mutex_lock', 'pthread_cond_wait',
                'pthread_cond_timedwait', 'pthread_cond_clockwait', 'pthread_cond_signal', 'pthread_cond_broadcast',
                'eventfd', 'eventfd_read', 'eventfd_write', 'close',
                'zc_available_memory', 'zc_pages_reserve', 'zc_pages_release', 'zc_process_watch', 'zc_kernels_best',
                'zc_message_encode', 'zc_mailbox_put']
  wraps += '-Wl,--wrap=' + name
endforeach
programs += executable(
  'cluster-model', 'cases.cpp', 'clock.cpp', 'control.cpp', 'job.cpp', 'kernels.cpp', 'llama.cpp', 'machine.cpp',
  'main.cpp', 'memory.cpp', 'nccl.cpp', 'package.cpp', 'seams.c', 'streams.cpp', 'threads.cpp', 'trace.cpp',
  cpp_args: ['-std=c++17', '-fno-exceptions', '-Wno-missing-field-initializers', '-Wno-unknown-pragmas'],
  link_args: wraps, dependencies: internal, export_dynamic: true, override_options: ['optimization=1', 'debug=false'])
