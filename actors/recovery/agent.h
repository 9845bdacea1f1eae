/* A rank's agent outlasts its worlds. Its thread listens at an endpoint of its own, and runs the change of views, also
 * while the caller is busy. While all is well it sends nothing. */
#pragma once

#include "actors/monitor/gauges.h"
#include "actors/recovery/view_change.h"
#include "base/fault.h"
#include "transport/address.h"

typedef struct zc_agent zc_agent;

typedef struct zc_agent_options {
    zc_member self;        /* but for its id and its endpoint */
    const zc_route *route; /* NULL listens only for this user on this node */
    zc_port_range ports;
    const char *job_key;    /* must outlive the agent */
    int first_rank, cohort; /* for a new rank */
    int launcher, progress; /* as in a world; they stay the caller's */
    zc_fault *fault;        /* it begins a change, and the agent raises it when another rank has begun one */
    const zc_gauges *gauges;
    const zc_text *briefing; /* must outlive the agent, and not change */
} zc_agent_options;

/* It listens, but answers only once it has started. */
zc_status zc_agent_open(const zc_agent_options *options, zc_agent **agent, zc_member *self);
/* Takes the view over. */
zc_status zc_agent_start(zc_agent *agent, zc_view *view);
void zc_agent_close(zc_agent **agent);

void zc_agent_set_rules(zc_agent *agent, const zc_view_rules *rules, const zc_credentials *credentials,
                        double timeout_s, double op_timeout_s);
/* Call it at each step. True if ranks wait to join. */
bool zc_agent_note_step(zc_agent *agent);

/* Once the caller has left its world: says that it is ready, and waits at most so long. The next view is the caller's
 * to free, and NULL if there is none yet. */
void zc_agent_get_ready(zc_agent *agent, bool wants_to_leave);
zc_status zc_agent_await(zc_agent *agent, double seconds, zc_view **view, bool *is_dismissed);
/* The world of that view stands. */
void zc_agent_run(zc_agent *agent);
