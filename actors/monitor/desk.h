/* Rank 0's picture of the job, and the monitors that it answers. */
#pragma once

#include "actors/monitor/monitor.h"

typedef struct zc_desk zc_desk;

/* The caller destroys `*desk` also on failure. */
zc_status zc_desk_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_desk **desk);
void zc_desk_destroy(zc_desk *desk);
/* A REPORT or a NOTICE. */
void zc_desk_take(zc_desk *desk, const zc_message *message);
void zc_desk_tick(zc_desk *desk, double seconds);
/* Answers requests. False once it has read its fill for this tick; otherwise the bell rings for the next. */
bool zc_desk_serve(zc_desk *desk);
int zc_desk_bell(const zc_desk *desk);
void zc_desk_close(zc_desk *desk);
