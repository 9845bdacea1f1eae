/* What a rank and its launcher know of each other. */
#pragma once

/* The status of a rank that has saved and stopped because it was told to. It is EX_TEMPFAIL. */
enum { ZC_EXIT_PREEMPTED = 75 };

/* It names a file of the launcher's. That has the last step that ended, in 8 bytes, and then in 4 for each local
 * rank twice the joins that it has begun. A rank that waits for the others on its way to a join adds one. */
#define ZC_PROGRESS_FILE "ZEROCAST_PROGRESS_FILE"
enum { ZC_JOINS_AT = 8 };
