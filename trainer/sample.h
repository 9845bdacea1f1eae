/* A taste of what the model has learnt. */
#pragma once

#include "trainer/gpt2.h"

/* Prints a few hundred bytes, or as many as a second allows. One rank may do this alone. */
zc_status zc_print_sample(zc_gpt2 *gpt2, const zc_shape *shape, uint64_t seed);
