/* The part of NCCL's binary interface that the model provides, so that it builds without NCCL's header. */
#pragma once

#include <cstddef>
#include <cuda_runtime_api.h>

namespace nccl {

struct Member; /* of a communicator */

/* With NCCL's numbers. */
enum Result { SUCCESS, CUDA_ERROR };
enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16 };
enum Reduction { SUM, PRODUCT, MAX, MIN };

struct Id {
    char bytes[128];
};

/* The start of ncclConfig_t. */
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

extern "C" {
Result ncclGetUniqueId(Id *id);
Result ncclCommInitRankConfig(Member **member, int count, Id id, int index, Config *config);
Result ncclGroupStart();
Result ncclGroupEnd();
Result ncclSend(const void *data, size_t count, Type type, int peer, Member *member, cudaStream_t stream);
Result ncclRecv(void *data, size_t count, Type type, int peer, Member *member, cudaStream_t stream);
Result ncclAllGather(const void *in, void *out, size_t count, Type type, Member *member, cudaStream_t stream);
Result ncclReduceScatter(const void *in, void *out, size_t count, Type type, Reduction reduction, Member *member,
                         cudaStream_t stream);
Result ncclAllReduce(const void *in, void *out, size_t count, Type type, Reduction reduction, Member *member,
                     cudaStream_t stream);
Result ncclBroadcast(const void *in, void *out, size_t count, Type type, int root, Member *member, cudaStream_t stream);
}

} // namespace nccl
