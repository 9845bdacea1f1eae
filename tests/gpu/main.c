/* gpu-checks DEVICE kernels | collectives | (training | strays | offload | pipelines | whole | snapshots) SEED SEEDS |
 * digest [traffic] | mistake NAME | optimizers KIND LAYOUTS
 *
 * Start it under a launcher. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/checks.h"

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int arguments;
        rank_main run;
    } checks[] = {
        {"kernels", 0, check_kernels},     {"collectives", 0, check_collectives}, {"training", 2, check_training},
        {"offload", 2, check_offload},     {"pipelines", 2, check_pipelines},     {"digest", 0, print_digest},
        {"digest", 1, print_digest},       {"mistake", 1, make_mistake},          {"strays", 2, check_strays},
        {"whole", 2, check_whole_tensors}, {"optimizers", 2, check_optimizers},   {"snapshots", 2, check_snapshots}};
    for (size_t i = 0; i < ZC_COUNT_OF(checks); i++) {
        if (argc != 3 + checks[i].arguments || strcmp(argv[2], checks[i].name) != 0)
            continue;
        long seeds[] = {argc > 4 ? strtol(argv[3], NULL, 10) : 0, argc > 4 ? strtol(argv[4], NULL, 10) : 0};
        return run_launched_rank(argv[1], checks[i].run, argc > 4 ? (void *)seeds : argv[3]);
    }
    fprintf(stderr, "gpu-checks: see the top of tests/gpu/main.c\n");
    return 2;
}
