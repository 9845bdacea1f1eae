/* Rank 0's picture of the job, and the monitors that it answers. */
#pragma once

#include "actors/monitor/report.h"
#include "transport/channel.h"

typedef struct zc_monitor_server zc_monitor_server;

/* The caller destroys `*server` also on failure. */
zc_status zc_monitor_server_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_monitor_server **server);
void zc_monitor_server_destroy(zc_monitor_server *server);
/* A REPORT or a NOTICE. */
void zc_monitor_server_take(zc_monitor_server *server, const zc_message *message);
void zc_monitor_server_tick(zc_monitor_server *server, double seconds);
/* Answers requests. False once it has read its fill for this tick; otherwise its descriptor is readable for the next.
 */
bool zc_monitor_server_serve(zc_monitor_server *server);
int zc_monitor_server_fd(const zc_monitor_server *server);
void zc_monitor_server_close(zc_monitor_server *server);
