#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "actors/supervisor/roll.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/launch.h"
#include "transport/guard.h"

static int become_program(void *context) {
    char **argv = context;
    execvp(argv[0], argv);
    const char *rank = getenv("LOCAL_RANK"), *cause = strerror(errno);
    if (!rank || strcmp(rank, "0") == 0)
        zc_log("cannot run %s: %s", argv[0], cause);
    return ZC_EXIT_BAD_INPUT;
}

static zc_status prepare_nodes(const zc_launch_plan *plan, const char *address) {
    const char *key = getenv("ZEROCAST_JOB_KEY");
    if (plan->node >= plan->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--node-rank is %lld, but --nnodes is %lld", (long long)plan->node,
                       (long long)plan->nodes);
    if (plan->nodes == 1)
        return ZC_OK;
    if (!address || !key || strlen(key) < ZC_SHORTEST_JOB_KEY)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "several nodes need --master-addr, and one secret of %d characters or more in ZEROCAST_JOB_KEY",
                       ZC_SHORTEST_JOB_KEY);
    setenv("MASTER_ADDR", address, 1);
    setenv("MASTER_PORT", "29500", 0);
    return ZC_OK;
}

int zc_command_run(int argc, char **argv) {
    zc_launch_plan plan = {.ranks = 1, .nodes = 1};
    const char *address = getenv("MASTER_ADDR");
    zc_flag flags[] = {
        {"--ranks", "N", "processes to start on this node (1)", .number = &plan.ranks, 1, ZC_MAX_LOCAL_RANKS},
        ZC_RESTARTS_FLAG(plan),
        {"--nnodes", "N", "nodes, on each of which this command is run (1)", .number = &plan.nodes, 1, ZC_MAX_RANKS},
        {"--node-rank", "I", "this node's number (0)", .number = &plan.node, 0, ZC_MAX_RANKS},
        {"--master-addr", "HOST", "node 0, whose ports MASTER_PORT (29500) and the next are used", .text = &address},
        {NULL}};
    int program = zc_flags_parse(argc, argv, "zerocast run [OPTION]... -- PROGRAM [ARG]...", flags, true);
    if (program < 0)
        return zc_flags_exit_status(program);
    if (prepare_nodes(&plan, address) != ZC_OK)
        return zc_exit_for_bad_input();
    if (program < argc)
        return zc_launch(&plan, become_program, argv + program);
    zc_set_error("run needs a program: zerocast run [OPTION]... -- PROGRAM [ARG]...");
    return zc_exit_for_bad_input();
}
