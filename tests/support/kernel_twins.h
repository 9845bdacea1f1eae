/* Compares a table of kernels with the plain one. It needs no library, so it also runs under emulation. */
#pragma once

#include "cpu/kernels.h"

/* The name of the first kernel whose bits differ, or NULL. */
const char *kernel_that_differs(const zc_kernels *table);
