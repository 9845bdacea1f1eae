/* What a rank and its launcher know of each other. */
#pragma once

/* The status of a rank that has saved and stopped because it was told to. It is EX_TEMPFAIL. */
enum { ZC_EXIT_PREEMPTED = 75 };

/* It names a file of the launcher's. That has the last step that ended, in 8 bytes, and then a byte for each local
 * rank, which is 1 while that rank waits for the others to join. */
#define ZC_PROGRESS_FILE "ZEROCAST_PROGRESS_FILE"
enum { ZC_JOINING_AT = 8 };
