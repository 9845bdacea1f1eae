/* Preloaded, it kills the process when it first syncs a file, as a save does just before it commits. */
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

int fsync(int fd) {
    struct stat facts;
    return fstat(fd, &facts) == 0 && S_ISREG(facts.st_mode) ? raise(SIGKILL) : 0;
}
