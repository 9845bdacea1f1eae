/* Each rank's monitor sends its figures to rank 0's, which serves whoever attaches: see docs/monitoring.md. */
#pragma once

#include "actors/monitor/report.h"
#include "transport/channel.h"

/* `outlet` is a ROUTER on rank 0, if anyone may attach, and stays the caller's. It begins its work on START. */
zc_status zc_monitor_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_actor **actor);
