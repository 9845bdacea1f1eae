#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/cli.h"
#include "cli/launch.h"

static int become_program(void *context) {
    char **argv = context;
    execvp(argv[0], argv);
    const char *rank = getenv("RANK"), *cause = strerror(errno);
    if (!rank || strcmp(rank, "0") == 0)
        zc_log("cannot run %s: %s", argv[0], cause);
    return ZC_EXIT_BAD_INPUT;
}

int zc_command_run(int argc, char **argv) {
    zc_launch_plan plan = {.ranks = 1};
    zc_flag flags[] = {{"--ranks", "N", "processes to start (1)", .number = &plan.ranks, 1, ZC_MAX_LOCAL_RANKS},
                       ZC_RESTARTS_FLAG(plan),
                       {NULL}};
    int program = zc_flags_parse(argc, argv, "zerocast run [OPTION]... -- PROGRAM [ARG]...", flags, true);
    if (program < 0)
        return zc_flags_exit_status(program);
    if (program < argc)
        return zc_launch(&plan, become_program, argv + program);
    zc_set_error("run needs a program: zerocast run [OPTION]... -- PROGRAM [ARG]...");
    return zc_exit_for_bad_input();
}
