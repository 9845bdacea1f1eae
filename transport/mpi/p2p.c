/* Sends and receives through one MPI. Its mpi.h gives the types and constants, and dlsym the addresses. */
#include <dlfcn.h>
#include <math.h>
#include <mpi.h>
#include <stdlib.h>
#include <time.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "transport/mpi/build.h"

/* MPI's counts have 31 bits, so longer data goes in pieces. */
enum { PIECE_BYTES = 1 << 30 };
enum { BUSY_POLLS = 8, SHORTEST_PAUSE_NS = 20000, LONGEST_PAUSE_NS = 1000000, PAUSES_PER_WAIT = 100 };

/* clang-format off */
#define CALLS(X)                                                                                                    \
    X(Initialized) X(Finalized) X(Query_thread) X(Init_thread) X(Finalize) X(Comm_size) X(Comm_split) X(Comm_free) \
    X(Comm_set_errhandler) X(Error_string) X(Isend) X(Irecv) X(Test)
/* clang-format on */

typedef struct interface {
#define DECLARE(name) __typeof__(MPI_##name) *name;
    CALLS(DECLARE)
    MPI_Comm world;
    MPI_Errhandler errors_return;
    MPI_Datatype byte;
} interface;

typedef struct session {
    zc_p2p p2p;
    interface mpi;
    MPI_Comm comm;
    bool has_comm;
    int rank;
    zc_fault *fault;
    MPI_Request *requests;
    size_t posted, done, room;
} session;

#ifdef OPEN_MPI
/* Its handles are the addresses of objects. A program that links MPI has its own copies, which the library then uses.
 */
static void *find_object(void *library, const char *name) {
    void *copy = dlsym(RTLD_DEFAULT, name);
    return copy ? copy : dlsym(library, name);
}
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) ((type)find_object(library, #global))
#endif

static zc_status find_interface(void *library, interface *mpi) {
#define FIND(name)                                              \
    if (!(*(void **)&mpi->name = dlsym(library, "MPI_" #name))) \
        return ZC_FAIL(ZC_ERR_INPUT, "this MPI lacks MPI_" #name);
    CALLS(FIND)
    mpi->world = MPI_COMM_WORLD;
    mpi->errors_return = MPI_ERRORS_RETURN;
    mpi->byte = MPI_BYTE;
    return ZC_OK;
}

static bool is_running(const interface *mpi) {
    int has_begun = 0, has_ended = 0;
    mpi->Initialized(&has_begun);
    mpi->Finalized(&has_ended);
    return has_begun && !has_ended;
}

static int started_ranks(void *library) {
    interface mpi;
    int ranks = 0;
    if (find_interface(library, &mpi) == ZC_OK && is_running(&mpi))
        mpi.Comm_size(mpi.world, &ranks);
    return ranks;
}

/* False once the fault is raised, whoever raised it. */
static bool check(const session *self, int error) {
    char text[MPI_MAX_ERROR_STRING] = "";
    if (error != MPI_SUCCESS) {
        self->mpi.Error_string(error, text, &(int){0});
        zc_p2p_fail(self->fault, "MPI failed on rank %d: %s", self->rank, text);
    }
    return !zc_fault_raised(self->fault);
}

/* NULL once the job has failed. */
static MPI_Request *new_request(session *self) {
    if (self->posted == self->room) {
        MPI_Request *grown = realloc(self->requests, (2 * self->room + 1) * sizeof(MPI_Request));
        if (!grown) {
            zc_fault_raise(self->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->rank);
            return NULL;
        }
        self->requests = grown;
        self->room = 2 * self->room + 1;
    }
    return zc_fault_raised(self->fault) ? NULL : &self->requests[self->posted++];
}

static void post(zc_p2p *p2p, bool is_send, int peer, void *data, size_t bytes) {
    session *self = (session *)p2p;
    MPI_Request *request;
    for (size_t at = 0; at < bytes && (request = new_request(self)); at += PIECE_BYTES) {
        int count = (int)zc_min(bytes - at, PIECE_BYTES);
        check(self, is_send ? self->mpi.Isend((char *)data + at, count, self->mpi.byte, peer, 0, self->comm, request)
                            : self->mpi.Irecv((char *)data + at, count, self->mpi.byte, peer, 0, self->comm, request));
    }
}

/* Testing one request moves them all. */
static bool test(zc_p2p *p2p) {
    session *self = (session *)p2p;
    for (int is_done = 0; self->done < self->posted; self->done++)
        if (!check(self, self->mpi.Test(&self->requests[self->done], &is_done, MPI_STATUS_IGNORE)) || !is_done)
            return false;
    self->posted = self->done = 0;
    return true;
}

/* MPI moves data only while it is polled, and its own waits spin. A pause grows with the time already waited. */
static void wait_for_all(zc_p2p *p2p) {
    double start = zc_now();
    for (int polls = 0; !zc_fault_raised(((session *)p2p)->fault) && !test(p2p); polls++) {
        double pause = fmin(LONGEST_PAUSE_NS, SHORTEST_PAUSE_NS + 1e9 * (zc_now() - start) / PAUSES_PER_WAIT);
        if (polls % BUSY_POLLS == BUSY_POLLS - 1)
            nanosleep(&(struct timespec){0, (long)pause}, NULL);
    }
}

static void destroy(zc_p2p *p2p) {
    session *self = (session *)p2p;
    if (self->has_comm && !zc_fault_raised(self->fault) && is_running(&self->mpi))
        self->mpi.Comm_free(&self->comm);
    free(self->requests);
    free(self);
}

/* MPI starts once in a process, and so outlives a world. After a failure its end would wait for the lost ranks. */
static void end_at_exit(int status, void *library) {
    interface mpi;
    if (status == 0 && find_interface(library, &mpi) == ZC_OK && is_running(&mpi))
        mpi.Finalize();
}

static zc_status start(void *library, session *self, int ranks) {
    interface *mpi = &self->mpi;
    int has_begun = 0, has_ended = 0, level = 0, size = 0;
    ZC_TRY(find_interface(library, mpi));
    mpi->Initialized(&has_begun);
    mpi->Finalized(&has_ended);
    if (has_ended || (has_begun ? mpi->Query_thread(&level)
                                : mpi->Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level)) != MPI_SUCCESS)
        return ZC_FAIL(ZC_ERR_SYSTEM, "MPI %s", has_ended ? "has been finalised already" : "cannot start");
    if (!has_begun)
        on_exit(end_at_exit, library);
    if (level < MPI_THREAD_MULTIPLE)
        return ZC_FAIL(ZC_ERR_INPUT, "the caller has started MPI without MPI_THREAD_MULTIPLE, which Zerocast's threads "
                                     "need; ask for it with MPI_Init_thread");
    mpi->Comm_size(mpi->world, &size);
    if (size != ranks)
        return ZC_FAIL(ZC_ERR_INPUT, "the job has %d ranks, but MPI has %d; under srun, add --mpi=pmix", ranks, size);
    self->has_comm = check(self, mpi->Comm_split(mpi->world, 0, self->rank, &self->comm));
    if (self->has_comm)
        check(self, mpi->Comm_set_errhandler(self->comm, mpi->errors_return));
    return zc_fault_check(self->fault);
}

static zc_status open_session(void *library, int rank, int ranks, zc_fault *fault, zc_p2p **p2p) {
    session *self = calloc(1, sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    self->p2p = (zc_p2p){"mpi", true, NULL, post, test, wait_for_all, destroy};
    self->rank = rank;
    self->fault = fault;
    zc_status status = start(library, self, ranks);
    if (status == ZC_OK)
        *p2p = &self->p2p;
    else
        destroy(&self->p2p);
    return status;
}

const zc_mpi_build ZC_MPI_BUILD = {started_ranks, open_session};
