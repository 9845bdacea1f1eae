/* Turns collectives and transfers into calls of NCCL. */
#include "base/numbers.h"
#include "transport/nccl/session.h"

static const unsigned types[] = {ZC_NCCL_F32, ZC_NCCL_BF16, ZC_NCCL_F16, ZC_NCCL_F64, ZC_NCCL_I64, ZC_NCCL_U8};
static const unsigned operations[] = {ZC_NCCL_SUM, ZC_NCCL_MIN, ZC_NCCL_MAX};

static bool exchange(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *op) {
    if (group->count == 1)
        return true;
    cudaStream_t stream = nccl->stream->handle;
    zc_nccl_result result = nccl->call.GroupStart();
    for (int peer = 0; peer < group->count; peer++) {
        if (peer == group->me)
            continue;
        void *from = zc_element(op->send, op->dtype, (size_t)peer * op->count);
        void *to = zc_element(op->receive, op->dtype, (size_t)peer * op->count);
        result = zc_nccl_first_error(result,
                                     nccl->call.Send(from, op->count, types[op->dtype], peer, group->handle, stream));
        result =
            zc_nccl_first_error(result, nccl->call.Recv(to, op->count, types[op->dtype], peer, group->handle, stream));
    }
    return zc_nccl_await_launch(nccl, group, zc_nccl_first_error(result, nccl->call.GroupEnd()));
}

static zc_nccl_result add_to_launch(const zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *op) {
    if (op->kind == ZC_REDUCE_SCATTER_IN_SWITCH)
        return nccl->call.ReduceScatter(op->send, op->receive, op->count, types[op->dtype], ZC_NCCL_SUM, group->handle,
                                        nccl->stream->handle);
    return nccl->call.AllGather(op->send, op->receive ? op->receive : op->scratch, op->count, types[op->dtype],
                                group->handle, nccl->stream->handle);
}

static void launch_together(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *ops, size_t count) {
    zc_nccl_result result = nccl->call.GroupStart();
    for (const zc_collective *op = ops; op < ops + count; op++)
        result = zc_nccl_first_error(result, add_to_launch(nccl, group, op));
    zc_nccl_await_launch(nccl, group, zc_nccl_first_error(result, nccl->call.GroupEnd()));
}

/* In pieces of one size, since some members may bring host memory and others not. */
static void in_pieces(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *op) {
    zc_cuda_stream *stream = nccl->stream;
    size_t item = zc_dtype_size(op->dtype);
    bool gives = op->kind == ZC_ALL_REDUCE || op->root == group->me, on_host = !zc_cuda_reaches(op->receive);
    for (size_t at = 0, count; at < op->count; at += count) {
        count = op->on_device ? op->count : zc_min(op->count - at, ZC_CUDA_STAGING_BYTES / item);
        void *receive = zc_element(op->receive, op->dtype, at), *place = on_host ? stream->staging : receive;
        if (gives)
            zc_cuda_copy_now(stream, place, zc_element(op->send, op->dtype, at), count * item);
        if (zc_fault_raised(nccl->fault))
            return;
        zc_nccl_result result =
            op->kind == ZC_BROADCAST
                ? nccl->call.Broadcast(place, place, count, types[op->dtype], op->root, group->handle, stream->handle)
                : nccl->call.AllReduce(place, place, count, types[op->dtype], operations[op->op], group->handle,
                                       stream->handle);
        zc_nccl_await_launch(nccl, group, result);
        zc_cuda_copy_now(stream, receive, place, count * item);
    }
}

static void run_one(zc_nccl *nccl, const zc_nccl_group *group, const zc_collective *op) {
    zc_cuda_stream *stream = nccl->stream;
    size_t bytes = op->count * zc_dtype_size(op->dtype), own = (size_t)group->me * bytes;
    if (op->kind == ZC_REDUCE_SCATTER) {
        zc_fault_raise(nccl->fault, ZC_ERR_USAGE, "rank %d began a reduce-scatter between GPUs", nccl->interface.rank);
    } else if (op->kind == ZC_ALL_TO_ALL) {
        if (exchange(nccl, group, op))
            zc_cuda_copy_now(stream, (char *)op->receive + own, (const char *)op->send + own, bytes);
    } else if (group->count == 1) {
        zc_cuda_copy_now(stream, op->receive, op->send, op->receive ? bytes : 0);
    } else if (op->kind == ZC_BARRIER) {
        in_pieces(nccl, group, &(zc_collective){ZC_ALL_REDUCE, op->group, stream->staging, stream->staging, 1, ZC_U8});
    } else {
        in_pieces(nccl, group, op);
    }
}

void zc_nccl_run_collectives(zc_nccl *nccl, const zc_collective *ops, size_t count) {
    for (size_t at = 0, end; at < count; at = end) {
        const zc_nccl_group *group = zc_nccl_find_group(nccl, ops[at].group);
        if (!group || zc_fault_raised(nccl->fault))
            return;
        end = at + 1;
        if ((ops[at].kind != ZC_ALL_GATHER && ops[at].kind != ZC_REDUCE_SCATTER_IN_SWITCH) || group->count == 1) {
            run_one(nccl, group, &ops[at]);
            continue;
        }
        while (end < count && ops[end].kind == ops[at].kind && ops[end].group.members == ops[at].group.members &&
               ops[end].window == ops[at].window)
            end++;
        (ops[at].window ? zc_nccl_gather_through_window : launch_together)(nccl, group, ops + at, end - at);
    }
}

void zc_nccl_run_transfers(zc_nccl *nccl, const zc_transfer *transfers, size_t count) {
    const zc_nccl_group *world = &nccl->groups[0];
    if (world->count == 1)
        zc_fault_raise(nccl->fault, ZC_ERR_USAGE, "a job of one GPU has nobody to send to");
    if (zc_fault_raised(nccl->fault))
        return;
    cudaStream_t stream = nccl->stream->handle;
    zc_nccl_result result = nccl->call.GroupStart();
    for (const zc_transfer *t = transfers; t < transfers + count; t++)
        result = zc_nccl_first_error(
            result, t->is_send ? nccl->call.Send(t->data, t->count, types[t->dtype], t->peer, world->handle, stream)
                               : nccl->call.Recv(t->data, t->count, types[t->dtype], t->peer, world->handle, stream));
    zc_nccl_await_launch(nccl, world, zc_nccl_first_error(result, nccl->call.GroupEnd()));
}
