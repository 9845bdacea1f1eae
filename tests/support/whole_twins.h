/* zc_tensors_read and zc_tensors_write against their plain twins, on any device. */
#pragma once

#include "tests/support/toy.h"

/* Within a rank. Two engines of this run train a step, and one is then read and written by each kind of call. */
void compare_whole_tensors(const test_rank *me, toy_run *run);
