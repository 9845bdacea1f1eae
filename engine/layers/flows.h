/* Activations, from the pass that emits them to the last that needs them. */
#pragma once

#include "engine/layers/cells.h"

/* Takes the answers of the pipeline-stage. */
void zc_flows_listen(zc_engine *engine);
zc_status zc_flow_new(zc_flow **owner);
void zc_flow_drop(zc_runner *runner, zc_flow **flow);
zc_status zc_flow_announce(const zc_runner *runner, zc_flow **flow, int pipe_stage);
zc_status zc_flow_transfer(zc_runner *runner, const zc_action *action);
/* Has it in device memory, for the work that the caller queues next. */
zc_status zc_flow_await(zc_runner *runner, zc_flow *flow);
zc_status zc_flow_offload(zc_runner *runner, zc_flow *flow);
