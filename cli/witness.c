#include "cli/witness.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Or a pkill that is meant for the launcher would find this process too. */
static void drop_name(void) {
    prctl(PR_SET_NAME, "zc-witness");
    size_t length = 0;
    FILE *command = fopen("/proc/self/cmdline", "re");
    while (command && fgetc(command) != EOF)
        length++;
    if (command)
        fclose(command);
    memset(program_invocation_name, 0, length);
    snprintf(program_invocation_name, length, "zc-witness");
}

pid_t zc_witness_start(void) {
    pid_t launcher = getpid(), witness = fork();
    if (witness)
        return witness;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    drop_name();
    while (getppid() == launcher)
        pause();
    _exit(0);
}

bool zc_witness_has_got(pid_t witness, int signal) {
    static const char label[] = "ShdPnd:";
    char line[256];
    unsigned long long pending = 0;
    snprintf(line, sizeof line, "/proc/%d/status", witness);
    FILE *status = fopen(line, "re");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, label, strlen(label)) == 0)
            pending = strtoull(line + strlen(label), NULL, 16);
    if (status)
        fclose(status);
    return pending >> (signal - 1) & 1;
}

void zc_witness_stop(pid_t witness) {
    if (witness > 0 && kill(witness, SIGKILL) == 0)
        waitpid(witness, NULL, 0);
}
