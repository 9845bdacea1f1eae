/* Sends and receives on the connections, and sleeps on their queues. */
#include <stdlib.h>
#include <sys/uio.h>

#include "base/numbers.h"
#include "transport/fabric/session.h"
#include "transport/message.h"

/* A wake-up that the provider misses costs no more than this. */
enum { LONGEST_SLEEP_MS = 100, READ_AT_ONCE = 16 };

static void fail(const zc_fabric *fabric, const zc_fabric_request *request, int error) {
    if (error == FI_ETRUNC || error == FI_EMSGSIZE)
        zc_fault_raise(fabric->options.fault, ZC_ERR_USAGE,
                       "rank %d expects %zu bytes, but rank %d sends another number", fabric->options.rank,
                       request->bytes, request->peer);
    else
        zc_p2p_fail(fabric->options.fault, "rank %d has lost its connection for tensors %s rank %d: %s",
                    fabric->options.rank, request->is_send ? "to" : "from", request->peer,
                    error == FI_ECANCELED ? "it was closed or reset" : fabric->library.strerror(error));
}

/* The table may move, so an operation's context is its index. */
static void *new_request(zc_fabric *fabric, zc_fabric_request request) {
    if (fabric->request_count == fabric->request_room) {
        zc_fabric_request *grown = realloc(fabric->requests, (2 * fabric->request_room + 1) * sizeof *grown);
        if (!grown) {
            zc_fault_raise(fabric->options.fault, ZC_ERR_MEMORY, "rank %d is out of memory", fabric->options.rank);
            return NULL;
        }
        fabric->requests = grown;
        fabric->request_room = 2 * fabric->request_room + 1;
    }
    fabric->requests[fabric->request_count++] = request;
    return (void *)(uintptr_t)fabric->request_count; /* NOLINT(performance-no-int-to-ptr) */
}

static const zc_fabric_request *request_of(const zc_fabric *fabric, const void *context) {
    return &fabric->requests[(uintptr_t)context - 1];
}

static void post(zc_p2p *p2p, bool is_send, int peer, void *data, size_t bytes) {
    zc_fabric *fabric = (zc_fabric *)p2p;
    const zc_fabric_connection *connection = is_send ? &fabric->peers[peer].out : &fabric->peers[peer].in;
    struct fi_msg message = {&(struct iovec){data, bytes}, .iov_count = 1,
                             .context = new_request(fabric, (zc_fabric_request){peer, is_send, bytes})};
    if (!message.context)
        return;
    ssize_t result = is_send ? fi_sendmsg(connection->endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                             : fi_recvmsg(connection->endpoint, &message, FI_COMPLETION);
    if (result)
        fail(fabric, request_of(fabric, message.context), (int)-result);
    else if (!connection->queue->pending++)
        fabric->busy[fabric->busy_count++] = connection->queue;
}

static void take_error(const zc_fabric *fabric, const zc_fabric_queue *queue, ssize_t result) {
    struct fi_cq_err_entry error = {0};
    if (result == -FI_EAVAIL && fi_cq_readerr(queue->cq, &error, 0) > 0 && error.op_context)
        fail(fabric, request_of(fabric, error.op_context), abs(error.err));
    else
        zc_p2p_fail(fabric->options.fault, "libfabric failed on rank %d: %s", fabric->options.rank,
                    fabric->library.strerror(error.err ? abs(error.err) : (int)-result));
}

static void read_queue(const zc_fabric *fabric, zc_fabric_queue *queue) {
    struct fi_cq_msg_entry done[READ_AT_ONCE];
    while (queue->pending && !zc_fault_raised(fabric->options.fault)) {
        ssize_t count = fi_cq_read(queue->cq, done, READ_AT_ONCE);
        if (count == -FI_EAGAIN)
            return;
        if (count < 0)
            take_error(fabric, queue, count);
        for (ssize_t i = 0; i < count; i++, queue->pending--) {
            const zc_fabric_request *request = request_of(fabric, done[i].op_context);
            if (!request->is_send && done[i].len != request->bytes)
                fail(fabric, request, FI_EMSGSIZE);
        }
    }
}

static bool test(zc_p2p *p2p) {
    zc_fabric *fabric = (zc_fabric *)p2p;
    for (int i = fabric->busy_count - 1; i >= 0; i--) {
        read_queue(fabric, fabric->busy[i]);
        if (!fabric->busy[i]->pending)
            fabric->busy[i] = fabric->busy[--fabric->busy_count];
    }
    if (!fabric->busy_count)
        fabric->request_count = 0;
    return !fabric->busy_count;
}

static void sleep_on_queues(const zc_fabric *fabric) {
    for (int i = 0; i < fabric->busy_count; i++) {
        if (fi_trywait(fabric->fabric, &(struct fid *){&fabric->busy[i]->cq->fid}, 1) != 0)
            return;
        fabric->sleepers[i] = (struct pollfd){fabric->busy[i]->fd, POLLIN};
    }
    fabric->sleepers[fabric->busy_count] = (struct pollfd){fabric->options.fault->event_fd, POLLIN};
    poll(fabric->sleepers, (nfds_t)fabric->busy_count + 1, LONGEST_SLEEP_MS);
}

static void wait_for_all(zc_p2p *p2p) {
    const zc_fabric *fabric = (zc_fabric *)p2p;
    while (!test(p2p) && !zc_fault_raised(fabric->options.fault))
        sleep_on_queues(fabric);
}

static void destroy(zc_p2p *p2p) {
    zc_fabric *fabric = (zc_fabric *)p2p;
    zc_fabric_disconnect(fabric);
    if (fabric->info)
        fabric->library.freeinfo(fabric->info);
    free(fabric->addresses);
    free(fabric->peers);
    free(fabric->requests);
    free(fabric->busy);
    free(fabric->sleepers);
    free(fabric);
}

static zc_status start(zc_fabric *fabric) {
    size_t ranks = (size_t)fabric->options.ranks;
    fabric->addresses = calloc(ranks, sizeof *fabric->addresses);
    fabric->peers = calloc(ranks, sizeof *fabric->peers);
    fabric->busy = calloc(ranks + 1, sizeof(zc_fabric_queue *));
    fabric->sleepers = calloc(ranks + 2, sizeof *fabric->sleepers);
    if (!fabric->addresses || !fabric->peers || !fabric->busy || !fabric->sleepers)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_fabric_load(fabric));
    return zc_fabric_listen(fabric);
}

zc_status zc_fabric_open(const zc_fabric_options *options, zc_fabric_address **addresses, zc_p2p **p2p) {
    zc_fabric *fabric = calloc(1, sizeof *fabric);
    if (!fabric)
        return ZC_NO_MEMORY();
    fabric->p2p = (zc_p2p){"libfabric", false, zc_fabric_connect, post, test, wait_for_all, destroy};
    fabric->options = *options;
    zc_status status = start(fabric);
    if (status != ZC_OK) {
        destroy(&fabric->p2p);
        return status;
    }
    *addresses = fabric->addresses;
    *p2p = &fabric->p2p;
    return ZC_OK;
}
