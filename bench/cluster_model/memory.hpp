/* Memory without data. Large allocations are addresses alone, so that those of 512 GPUs fit one process. */
#pragma once

#include <cstddef>

namespace model {

/* Ranks must still agree on plans, norms and flags. So copies and collectives up to this size move real bytes. */
constexpr size_t LARGEST_CARRIED = 64 << 10;

enum class Place { DEVICE, PINNED, PAGEABLE };

/* It counts toward no rank's memory. */
void *reserve(size_t bytes, Place place);
Place place_of(const void *memory);

} // namespace model
