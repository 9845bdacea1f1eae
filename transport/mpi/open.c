/* Finds out which MPI, if any, this process belongs to, and loads it. */
#include "transport/mpi/open.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/library.h"
#include "base/text.h"
#include "transport/mpi/build.h"

#ifdef ZC_HAS_OPEN_MPI
#define OPEN_MPI_BUILD &zc_open_mpi
#else
#define OPEN_MPI_BUILD NULL
#endif
#ifdef ZC_HAS_MPICH
#define MPICH_BUILD &zc_mpich
#else
#define MPICH_BUILD NULL
#endif

enum { OPEN_MPI, MPICH, FAMILIES, MOST_NAMES = 2 };

/* Intel MPI and Cray's have MPICH's binary interface, under the first of its names. */
static const struct family {
    const char *name, *headers, *sonames[MOST_NAMES];
    const zc_mpi_build *build;
} families[FAMILIES] = {{"Open MPI", "libopenmpi-dev", {"libmpi.so.40"}, OPEN_MPI_BUILD},
                        {"MPICH", "libmpich-dev", {"libmpi.so.12", "libmpich.so.12"}, MPICH_BUILD}};

/* The first whose `proof` is set counts. `size` is NULL where the launcher's MPI cannot be told: srun's PMI-2 serves
 * several, and one that was built for another dialect ends the process. */
static const struct launcher {
    const char *proof, *size;
    int family;
} launchers[] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", OPEN_MPI},
                 {"MPI_LOCALNRANKS", "PMI_SIZE", MPICH},
                 {"PALS_APID", "PMI_SIZE", MPICH},
                 {"PMIX_RANK", "SLURM_STEP_NUM_TASKS", OPEN_MPI},
                 {"PMI_RANK", NULL, MPICH}};

static const struct launcher *find_launcher(void) {
    for (size_t i = 0; i < ZC_COUNT_OF(launchers); i++)
        if (getenv(launchers[i].proof))
            return &launchers[i];
    return NULL;
}

static void *open_library(const struct family *family, int flags) {
    void *library = NULL;
    for (int i = 0; !library && i < MOST_NAMES && family->sonames[i]; i++)
        library = dlopen(family->sonames[i], RTLD_NOW | flags);
    return library;
}

/* The MPI that is running in this process, and its ranks. */
static const struct family *find_started(int *ranks) {
    for (const struct family *family = families; family < families + FAMILIES; family++) {
        void *library = family->build ? open_library(family, RTLD_NOLOAD) : NULL;
        if (library && (*ranks = family->build->started_ranks(library)))
            return family;
    }
    return NULL;
}

bool zc_mpi_is_launched(void) {
    return find_launcher() || find_started(&(int){0});
}

bool zc_mpi_is_this_job(int ranks) {
    const struct launcher *launcher = find_launcher();
    /* Another launcher in between keeps MPI's channel from its children, and may start them again. */
    bool is_nested = getenv("TORCHELASTIC_RUN_ID") || getenv("ZEROCAST_LAUNCHER_PID");
    const char *size = launcher && launcher->size && !is_nested ? getenv(launcher->size) : NULL;
    int started;
    return find_started(&started) ? started == ranks : size && strtol(size, NULL, 10) == ranks;
}

static zc_status advise_mpirun(int ranks) {
    zc_text command = {0};
    zc_text_append_own_command(&command);
    zc_set_error("zerocast.transport is mpi, so start the job like this:\nmpirun -n %d --bind-to none%s", ranks,
                 zc_text_string(&command));
    zc_text_free(&command);
    return ZC_ERR_INPUT;
}

static zc_status load(int ranks, const zc_mpi_build **build, void **library) {
    const struct family *family = find_started(&(int){0});
    if (!family && !find_launcher())
        return advise_mpirun(ranks);
    family = family ? family : &families[find_launcher()->family];
    if (!(*build = family->build))
        return ZC_FAIL(ZC_ERR_INPUT, "this Zerocast was built without the headers of %s (%s)", family->name,
                       family->headers);
    zc_signal_actions actions;
    zc_signal_actions_save(&actions);
    if ((*library = open_library(family, RTLD_NOLOAD)))
        return ZC_OK;
    *library = open_library(family, RTLD_LOCAL);
    zc_signal_actions_restore(&actions);
    return *library ? ZC_OK
                    : ZC_FAIL(ZC_ERR_INPUT, "cannot load %s's %s; add its folder to LD_LIBRARY_PATH (%s)", family->name,
                              family->sonames[0], dlerror());
}

zc_status zc_mpi_load(int ranks) {
    return load(ranks, &(const zc_mpi_build *){NULL}, &(void *){NULL});
}

zc_status zc_mpi_open(int rank, int ranks, zc_fault *fault, zc_p2p **p2p) {
    const zc_mpi_build *build;
    void *library;
    ZC_TRY(load(ranks, &build, &library));
    return build->open(library, rank, ranks, fault, p2p);
}
