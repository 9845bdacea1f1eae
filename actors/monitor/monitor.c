#include "actors/monitor/monitor.h"

#include <stdlib.h>

#include "actors/monitor/report.h"
#include "actors/monitor/server.h"
#include "base/numbers.h"

#define TICK_S 0.25
/* Ranks report less often as they grow in number, so that rank 0's traffic does not grow with them. */
enum { LEAST_TICKS_PER_REPORT = 2, REPORTS_PER_TICK = 32 };

typedef struct monitor {
    zc_actor actor;
    zc_gauges *gauges;
    int ranks;
    uint64_t ticks, reports;
    zc_monitor_server *server;
    bool listens;
} monitor;

/* Messages take the shortest and the longest link in turn, so that one stopped rank hides no other. */
static bool pass_on(monitor *self, const zc_message *message) {
    unsigned distance = (unsigned)(self->ranks - self->gauges->rank);
    const zc_notice_message *head = &message->notice; /* a report begins alike */
    if (head->rank >= (uint64_t)self->ranks || (message->type == ZC_MSG_NOTICE && head->kind > ZC_HAS_FAILED))
        return false;
    if (self->gauges->rank)
        self->actor.post->send_peer(self->actor.post,
                                    head->route % 2 ? __builtin_ctz(distance) : 31 - __builtin_clz(distance), message);
    else if (self->server)
        zc_monitor_server_take(self->server, message);
    return true;
}

static void report(monitor *self) {
    zc_figures figures = zc_gauges_figures(self->gauges);
    zc_text text = {0};
    zc_report_pack(self->gauges, &figures, &text);
    zc_message *message = ZC_MESSAGE(REPORT, ZC_TO_MONITOR, (uint64_t)self->gauges->rank, self->reports++,
                                     self->gauges->progress, figures.step_s - figures.waiting_s);
    message->bytes = text.data;
    message->size = text.length;
    if (!text.failed)
        pass_on(self, message);
    zc_text_free(&text);
}

static void tick(monitor *self) {
    uint64_t period = zc_max(LEAST_TICKS_PER_REPORT, (size_t)self->ranks / REPORTS_PER_TICK);
    if (!self->ticks++ || (self->ticks + (uint64_t)self->gauges->rank) % period == 0)
        report(self);
    if (self->server)
        zc_monitor_server_tick(self->server, TICK_S);
    self->actor.post->after(self->actor.post, TICK_S, ZC_MESSAGE(TICK, ZC_TO_MONITOR, 0));
}

static bool handle(zc_actor *actor, const zc_message *message) {
    monitor *self = (monitor *)actor;
    bool is_known = true;
    if (message->type == ZC_MSG_STOP) {
        if (self->server) {
            report(self);
            zc_monitor_server_close(self->server);
        }
        return true;
    }
    if (message->type == ZC_MSG_START || message->type == ZC_MSG_TICK)
        tick(self);
    else if (message->type == ZC_MSG_REQUESTS)
        self->listens = false;
    else
        is_known = (message->type == ZC_MSG_REPORT || message->type == ZC_MSG_NOTICE) && pass_on(self, message);
    if (self->server && zc_monitor_server_serve(self->server) && !self->listens) {
        self->listens = true;
        actor->post->when_readable(actor->post, zc_monitor_server_fd(self->server),
                                   ZC_MESSAGE(REQUESTS, ZC_TO_MONITOR, 0));
    }
    return is_known;
}

static void destroy(zc_actor *actor) {
    zc_monitor_server_destroy(((monitor *)actor)->server);
    free(actor);
}

zc_status zc_monitor_new(int ranks, zc_gauges *gauges, zc_channel *outlet, zc_actor **actor) {
    monitor *self = malloc(sizeof *self);
    if (!self)
        return ZC_NO_MEMORY();
    *self = (monitor){{.handle = handle, .destroy = destroy}, gauges, ranks};
    *actor = &self->actor;
    return outlet ? zc_monitor_server_new(ranks, gauges, outlet, &self->server) : ZC_OK;
}
