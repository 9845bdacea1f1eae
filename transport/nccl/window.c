/* Gathers on the copy engines, which take no processor from the model's kernels.
 *
 * NCCL uses them when the result goes into a window: memory that the group has registered together. Each member then
 * writes its part to the same offset on all the others. The pool cannot be that window, since a rank that has left the
 * schedule keeps other units there than its peers do. So a gather lands in a window of its own, and is copied on. */
#include "base/numbers.h"
#include "base/text.h"
#include "transport/nccl/session.h"

enum { ALIGNMENT = 256 };

#define CURE "set zerocast.copy_engine_gathers to never"

/* A place in a list of gathers. */
typedef struct cursor {
    const zc_collective *op, *end;
    size_t at; /* in bytes of a member's part */
} cursor;

/* The same `width` bytes of each member's part, which lie side by side in the window. */
typedef struct piece {
    const zc_collective *op;
    size_t at, width;
    char *landing;
} piece;

static size_t part_bytes(const zc_collective *op) {
    return op->count * zc_dtype_size(op->dtype);
}

/* Moves `last` on. False when the window is full, or the list has ended. */
static bool take_piece(cursor *next, size_t members, piece *last) {
    if (next->op == next->end)
        return false;
    const zc_window *window = next->op->window;
    size_t used =
        last->op ? zc_round_up((size_t)(last->landing - (char *)window->memory) + last->width * members, ALIGNMENT) : 0;
    size_t room = (window->bytes - used) / members, rest = part_bytes(next->op) - next->at;
    size_t width = rest <= room ? rest : room / ALIGNMENT * ALIGNMENT;
    if (rest && !width)
        return false;
    *last = (piece){next->op, next->at, width, (char *)window->memory + used};
    *next = width == rest ? (cursor){next->op + 1, next->end} : (cursor){next->op, next->end, next->at + width};
    return true;
}

static void copy_on(zc_cuda_stream *stream, const piece *it, size_t members) {
    size_t part = part_bytes(it->op);
    if (it->width == part) {
        zc_cuda_copy_now(stream, it->op->receive, it->landing, part * members);
        return;
    }
    for (size_t member = 0; member < members; member++)
        zc_cuda_copy_now(stream, (char *)it->op->receive + member * part + it->at, it->landing + member * it->width,
                         it->width);
}

void zc_nccl_gather_through_window(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *ops, size_t count) {
    size_t members = (size_t)group->count;
    for (cursor next = {ops, ops + count}; next.op < next.end;) {
        cursor again = next;
        zc_nccl_result result = nccl->call.GroupStart();
        for (piece it = {0}; take_piece(&next, members, &it);)
            result = zc_nccl_first_error(result,
                                         nccl->call.AllGather((const char *)it.op->send + it.at, it.landing, it.width,
                                                              ZC_NCCL_U8, group->handle, nccl->stream->handle));
        if (!zc_nccl_await_launch(nccl, group, zc_nccl_first_error(result, nccl->call.GroupEnd())))
            return;
        for (piece it = {0}; take_piece(&again, members, &it);)
            if (it.op->receive)
                copy_on(nccl->stream, &it, members);
    }
}

void zc_nccl_open_window(zc_nccl *nccl, zc_window *window) {
    const zc_nccl_group *group = window->bytes ? zc_nccl_find_group(nccl, window->group) : NULL;
    zc_cuda_await_collectives_now(nccl->stream);
    if (!group || zc_fault_raised(nccl->fault))
        return;
    if (nccl->call.MemAlloc(&window->memory, window->bytes) != ZC_NCCL_SUCCESS) {
        window->memory = NULL;
        zc_fault_raise(nccl->fault, ZC_ERR_MEMORY, "the GPU of rank %d refused %s of memory for NCCL's window; " CURE,
                       nccl->interface.rank, zc_bytes_label(window->bytes).text);
        return;
    }
    /* Where the GPUs cannot map each other's memory, this succeeds without a handle, and NCCL's kernels gather. */
    nccl->advice = CURE;
    if (zc_nccl_await_launch(nccl, group,
                             nccl->call.CommWindowRegister(group->handle, window->memory, window->bytes,
                                                           (zc_nccl_window *)&window->handle, ZC_NCCL_SYMMETRIC)))
        /* NCCL sets up the copy engines at their first use, which allocates. */
        zc_nccl_gather_through_window(
            nccl, group,
            &(zc_collective){ZC_ALL_GATHER, .send = nccl->stream->staging, .count = ALIGNMENT, ZC_U8, .window = window},
            1);
    zc_cuda_finish_now(nccl->stream);
    nccl->advice = NULL;
}

void zc_nccl_close_window(zc_nccl *nccl, zc_window *window) {
    zc_cuda_await_collectives_now(nccl->stream);
    const zc_nccl_group *group = window->handle ? zc_nccl_find_group(nccl, window->group) : NULL;
    /* An abort has taken the communicator's windows with it. */
    if (group && group->handle && !zc_fault_raised(nccl->fault))
        zc_nccl_await_launch(nccl, group, nccl->call.CommWindowDeregister(group->handle, window->handle));
    if (window->memory)
        nccl->call.MemFree(window->memory);
}
