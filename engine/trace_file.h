/* The file of zerocast.trace. Appends from several clients overwrite each other on NFS, so no file has two writers:
 * rank 0 writes the trace, each other rank a part beside it, and at the end rank 0 moves the parts into the trace. */
#pragma once

#include "storage/files.h"

/* Each part is a trace in itself, for a job that fails before the end. */
zc_status zc_trace_file_start(const char *path, int rank);
zc_status zc_trace_file_append(const char *path, int rank, const zc_text *events);
/* For rank 0, once all others have written their last. A part that cannot be moved stays. */
zc_status zc_trace_file_finish(const char *path, int ranks);
