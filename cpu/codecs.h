/* The lossy forms of base/codec.h on the CPU. `begin` and `end` are elements, on block boundaries. */
#pragma once

#include "cpu/kernels.h"

void zc_cpu_encode(const zc_kernels *kernels, const zc_encode_job *job, size_t begin, size_t end);
void zc_cpu_decode(const zc_kernels *kernels, const zc_decode_job *job, size_t begin, size_t end);
