#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "actors/supervisor/membership.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/launch.h"
#include "engine/world/place.h"
#include "storage/files.h"
#include "transport/guard.h"

static int become_program(void *context) {
    char **argv = context;
    execvp(argv[0], argv);
    const char *rank = getenv("LOCAL_RANK"), *cause = strerror(errno);
    if (!rank || strcmp(rank, "0") == 0)
        zc_log("cannot run %s: %s", argv[0], cause);
    return ZC_EXIT_BAD_INPUT;
}

static zc_status read_node_sizes(zc_launch_plan *plan, const char *sizes) {
    if (plan->ranks || plan->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--node-sizes takes the place of --ranks and --nnodes; leave those out");
    bool differ = false;
    int64_t total = 0;
    for (const char *next = sizes; next; plan->nodes++) {
        char *end;
        long size = strtol(next, &end, 10);
        if (size < 1 || size > ZC_MAX_LOCAL_RANKS || (*end && *end != ','))
            return ZC_FAIL(ZC_ERR_INPUT, "--node-sizes is \"%.80s\"; it must be numbers from 1 to %d, as in 8,4", sizes,
                           ZC_MAX_LOCAL_RANKS);
        if (plan->nodes == plan->node) {
            plan->ranks = size;
            plan->uneven_first = total;
        }
        differ |= total != size * plan->nodes;
        total += size;
        next = *end ? end + 1 : NULL;
    }
    if (plan->node >= plan->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--node-rank is %lld, but --node-sizes ends with node %lld", (long long)plan->node,
                       (long long)plan->nodes - 1);
    plan->uneven_size = differ ? total : 0;
    return ZC_OK;
}

static zc_status prepare_nodes(const zc_launch_plan *plan, const char *address) {
    const char *key = getenv("ZEROCAST_JOB_KEY");
    if (plan->node >= plan->nodes)
        return ZC_FAIL(ZC_ERR_INPUT, "--node-rank is %lld, but --nnodes is %lld", (long long)plan->node,
                       (long long)plan->nodes);
    if (plan->nodes == 1)
        return ZC_OK;
    if (!address)
        return ZC_FAIL(ZC_ERR_INPUT, "several nodes need --master-addr");
    /* PyTorch's ranks make their own. Any other program says that it needs one. */
    if (key && strlen(key) < ZC_SHORTEST_JOB_KEY)
        return ZC_FAIL(ZC_ERR_INPUT, "ZEROCAST_JOB_KEY must be one secret of %d characters or more",
                       ZC_SHORTEST_JOB_KEY);
    setenv("MASTER_ADDR", address, 1);
    setenv("MASTER_PORT", "29500", 0);
    return ZC_OK;
}

/* The stand-in's folder is beside the command's in the Python package, and two levels further down in a checkout. */
static zc_status put_stand_in_on_path(void) {
    static const char *const places[] = {"../standin/path", "../python/zerocast/standin/path"};
    char program[PATH_MAX], found[PATH_MAX];
    const char *folder = realpath("/proc/self/exe", program) ? dirname(program) : NULL, *old = getenv("PYTHONPATH");
    for (size_t i = 0; folder && i < ZC_COUNT_OF(places); i++) {
        if (!realpath(zc_path_join(folder, places[i]).text, found))
            continue;
        zc_text path = {0};
        zc_text_printf(&path, "%s%s%s", found, old && *old ? ":" : "", old ? old : "");
        bool is_set = !path.failed && setenv("PYTHONPATH", zc_text_string(&path), 1) == 0;
        zc_text_free(&path);
        return is_set ? ZC_OK : ZC_NO_MEMORY();
    }
    return ZC_FAIL(ZC_ERR_INPUT, "--replace-deepspeed needs the zerocast command that the Python package installs");
}

int zc_command_run(int argc, char **argv) {
    zc_launch_plan plan = {0};
    const char *address = getenv("MASTER_ADDR"), *sizes = NULL;
    bool replaces = false;
    zc_flag flags[] = {
        {"--ranks", "N", "processes to start on this node (1)", .number = &plan.ranks, 1, ZC_MAX_LOCAL_RANKS},
        ZC_RESTARTS_FLAG(plan),
        ZC_JOIN_FLAG(plan),
        {"--nnodes", "N", "nodes, on each of which this command is run (1)", .number = &plan.nodes, 1, ZC_MAX_RANKS},
        {"--node-rank", "I", "this node's number (0)", .number = &plan.node, 0, ZC_MAX_RANKS},
        {"--node-sizes", "N,N...", "each node's ranks, instead of --ranks and --nnodes", .text = &sizes},
        {"--master-addr", "HOST", "node 0, whose ports MASTER_PORT (29500) and the next are used", .text = &address},
        {"--replace-deepspeed", "", "makes Python's `import deepspeed` give Zerocast", .present = &replaces},
        {NULL}};
    static const char usage[] = "zerocast run [OPTION]... -- PROGRAM [ARG]...\n\n"
                                "example: zerocast run --ranks 2 -- printenv RANK";
    int program = zc_flags_parse(argc, argv, usage, flags, true);
    if (program < 0)
        return zc_flags_exit_status(program);
    if (sizes && read_node_sizes(&plan, sizes) != ZC_OK)
        return zc_exit_for_bad_input();
    plan.ranks = plan.ranks ? plan.ranks : 1;
    plan.nodes = plan.nodes ? plan.nodes : 1;
    if (plan.join && zc_place_read_join(plan.join, &(int){0}, &(const char *){NULL}) != ZC_OK)
        return zc_exit_for_bad_input();
    if (prepare_nodes(&plan, address) != ZC_OK || (replaces && put_stand_in_on_path() != ZC_OK))
        return zc_exit_for_bad_input();
    if (program < argc)
        return zc_launch(&plan, become_program, argv + program);
    zc_set_error("run needs a program: zerocast run [OPTION]... -- PROGRAM [ARG]...");
    return zc_exit_for_bad_input();
}
