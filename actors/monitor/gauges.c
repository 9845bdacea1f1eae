#include "actors/monitor/gauges.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/machine.h"

/* Bytes of one step's events. */
enum { LONGEST_TRACE = 64 << 20 };

zc_figures zc_blank_figures(void) {
    zc_figures figures = {.size = sizeof figures};
    figures.loss = figures.rank_loss = figures.grad_norm = figures.lr = figures.loss_scale = figures.idle_share = NAN;
    figures.step_s = figures.forward_s = figures.backward_s = figures.update_s = figures.waiting_s = NAN;
    figures.tokens_s = figures.mfu = figures.left_s = figures.useful_share = NAN;
    return figures;
}

void zc_gauges_init(zc_gauges *gauges, int rank) {
    gauges->rank = rank;
    gauges->op_timeout_s = INFINITY;
    gauges->calendar_offset = zc_calendar_time() - zc_now();
    gauges->figures = zc_blank_figures();
    pthread_mutex_init(&gauges->lock, NULL);
}

void zc_gauges_destroy(zc_gauges *gauges) {
    zc_text_free(&gauges->trace);
    pthread_mutex_destroy(&gauges->lock);
}

void zc_gauges_restart(zc_gauges *gauges) {
    gauges->progress = gauges->silent = 0;
    gauges->collectives_ended = gauges->collectives_queued;
    gauges->traces = gauges->regroups = false;
    for (int track = 0; track < ZC_ACTOR_TRACKS; track++)
        for (int awaited = 0; awaited < ZC_AWAITED_COUNT; awaited++)
            gauges->backlog[track][awaited] = 0;
    zc_gauges_note_vote(gauges, ZC_GATHERS, NULL);
}

void zc_gauges_set_recoveries(zc_gauges *gauges, const zc_recoveries *recoveries) {
    pthread_mutex_lock(&gauges->lock);
    gauges->recoveries = *recoveries;
    pthread_mutex_unlock(&gauges->lock);
}

zc_recoveries zc_gauges_recoveries(zc_gauges *gauges) {
    pthread_mutex_lock(&gauges->lock);
    zc_recoveries recoveries = gauges->recoveries;
    pthread_mutex_unlock(&gauges->lock);
    return recoveries;
}

void zc_gauges_note(zc_gauges *gauges, const char *format, ...) {
    char line[ZC_JOURNAL_LINE] = "";
    zc_journal *journal = &gauges->journal;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&gauges->lock);
    if (strcmp(line, journal->lines[(journal->count + ZC_JOURNAL_LINES - 1) % ZC_JOURNAL_LINES]) != 0)
        memcpy(journal->lines[journal->count++ % ZC_JOURNAL_LINES], line, sizeof line);
    pthread_mutex_unlock(&gauges->lock);
}

zc_journal zc_gauges_journal(zc_gauges *gauges) {
    pthread_mutex_lock(&gauges->lock);
    zc_journal journal = gauges->journal;
    pthread_mutex_unlock(&gauges->lock);
    return journal;
}

void zc_gauges_count(zc_gauges *gauges, int engine, zc_work_kind kind, zc_tally more) {
    pthread_mutex_lock(&gauges->lock);
    zc_tally *tally = &gauges->tallies[engine][kind];
    *tally = (zc_tally){tally->count + more.count, tally->bytes + more.bytes, tally->seconds + more.seconds};
    pthread_mutex_unlock(&gauges->lock);
}

static void name_subject(zc_subject *subject, zc_work_kind kind, const char *unit) {
    size_t length = unit ? strnlen(unit, sizeof subject->unit - 1) : 0;
    subject->kind = kind;
    memcpy(subject->unit, unit ? unit : "", length);
    subject->unit[length] = '\0';
}

void zc_gauges_note_collective(zc_gauges *gauges, zc_work_kind kind, const char *unit) {
    pthread_mutex_lock(&gauges->lock);
    name_subject(&gauges->collectives[gauges->collectives_queued++ % ZC_SUBJECTS_KEPT], kind, unit);
    pthread_mutex_unlock(&gauges->lock);
}

void zc_gauges_note_vote(zc_gauges *gauges, zc_work_kind kind, const char *unit) {
    pthread_mutex_lock(&gauges->lock);
    name_subject(&gauges->vote, kind, unit);
    pthread_mutex_unlock(&gauges->lock);
}

/* The oldest collective that has not ended holds up all else. */
zc_wait_report zc_gauges_describe_wait(zc_gauges *gauges, const char *call, bool is_final, double seconds) {
    zc_wait_report report;
    pthread_mutex_lock(&gauges->lock);
    uint64_t ended = gauges->collectives_ended, open = gauges->collectives_queued - ended;
    const zc_subject *subject =
        open && open <= ZC_SUBJECTS_KEPT ? &gauges->collectives[ended % ZC_SUBJECTS_KEPT] : &gauges->vote;
    snprintf(report.text, sizeof report.text, "%s%.100s in step %llu\nrank %d waited %g s%s in %s",
             !subject->unit[0]             ? ""
             : subject->kind == ZC_GATHERS ? "the gather of "
                                           : "the reduction of ",
             subject->unit[0] ? subject->unit : call, (unsigned long long)gauges->figures.step + 1, gauges->rank,
             seconds, is_final ? " (zerocast.op_timeout_s)" : "", call);
    pthread_mutex_unlock(&gauges->lock);
    return report;
}

static void take_span(void *context, uint64_t tag, double start, double seconds) {
    zc_gauges *gauges = context;
    static const char *const names[ZC_WORK_KINDS] = {"gather", "reduction", "update", "swap", "transfer"};
    zc_work_kind kind = (zc_work_kind)(tag % ZC_WORK_KINDS);
    zc_gauges_count(gauges, (int)(tag / ZC_WORK_KINDS), kind, (zc_tally){.seconds = seconds});
    gauges->collectives_ended += kind == ZC_GATHERS || kind == ZC_REDUCTIONS;
    zc_gauges_trace(gauges,
                    kind == ZC_SWAPS     ? ZC_DISK_TRACK
                    : kind == ZC_UPDATES ? ZC_UPDATE_TRACK
                                         : ZC_STREAM_TRACK,
                    names[kind], start, seconds);
}

zc_span_sink zc_gauges_sink(zc_gauges *gauges, int engine, zc_work_kind kind) {
    return (zc_span_sink){take_span, gauges, (uint64_t)engine * ZC_WORK_KINDS + kind};
}

void zc_gauges_publish(zc_gauges *gauges, int engine, const zc_figures *figures, bool is_step) {
    pthread_mutex_lock(&gauges->lock);
    if (is_step || engine == gauges->engine || !gauges->step_count) {
        gauges->engine = engine;
        gauges->figures = *figures;
    }
    if (is_step)
        gauges->steps[gauges->step_count++ % ZC_STEPS_KEPT] =
            (zc_step_event){figures->step, figures->skipped_steps, figures->samples, figures->loss, figures->grad_norm,
                            figures->lr,   figures->loss_scale,    figures->step_s};
    else
        memset(gauges->tallies[engine], 0, sizeof gauges->tallies[engine]);
    pthread_mutex_unlock(&gauges->lock);
}

static zc_backlog backlog_of(const zc_gauges *gauges, int track) {
    static const char *const words[ZC_AWAITED_COUNT] = {"the disk", "other ranks' votes", "the stream"};
    zc_backlog backlog = {""};
    for (int awaited = ZC_AWAITED_COUNT - 1; awaited >= 0; awaited--) {
        int count = gauges->backlog[track][awaited];
        backlog = count > 0 ? (zc_backlog){words[awaited], backlog.queued + (uint64_t)count} : backlog;
    }
    return backlog;
}

static void copy_expert_load(zc_gauges *gauges, zc_expert_load *to, const zc_expert_load *from) {
    pthread_mutex_lock(&gauges->lock);
    to->experts = from->experts;
    memcpy(to->tokens, from->tokens, (size_t)from->experts * sizeof *from->tokens);
    pthread_mutex_unlock(&gauges->lock);
}

/* The step of another engine, which has no experts, leaves the last load standing. */
void zc_gauges_publish_expert_load(zc_gauges *gauges, zc_expert_load *load) {
    if (load->experts)
        copy_expert_load(gauges, &gauges->expert_load, load);
    load->experts = 0;
}

void zc_gauges_expert_load(zc_gauges *gauges, zc_expert_load *load) {
    copy_expert_load(gauges, load, &gauges->expert_load);
}

void zc_gauges_complete(zc_gauges *gauges, int engine, zc_figures *figures) {
    figures->group_collectives = (zc_tally){gauges->group_collectives, gauges->group_bytes, NAN};
    zc_tally *tallies[] = {&figures->gathers, &figures->reductions, &figures->updates, &figures->swaps};
    zc_backlog *actors[ZC_ACTOR_TRACKS] = {&figures->actors.param_owner,    &figures->actors.grad_bucketer,
                                           &figures->actors.optimizer,      &figures->actors.swapper,
                                           &figures->actors.pipeline_stage, &figures->actors.sequencer};
    pthread_mutex_lock(&gauges->lock);
    for (size_t kind = 0; kind < ZC_COUNT_OF(tallies); kind++)
        *tallies[kind] = gauges->tallies[engine][kind];
    const zc_recoveries *past = &gauges->recoveries;
    figures->recoveries = past->count;
    figures->useful_share = past->began_at ? fmax(0, 1 - past->lost_s / (zc_calendar_time() - past->began_at)) : NAN;
    pthread_mutex_unlock(&gauges->lock);
    for (int track = 0; track < ZC_ACTOR_TRACKS; track++)
        *actors[track] = backlog_of(gauges, track);
}

zc_figures zc_gauges_figures(zc_gauges *gauges) {
    pthread_mutex_lock(&gauges->lock);
    zc_figures figures = gauges->figures;
    int engine = gauges->engine;
    pthread_mutex_unlock(&gauges->lock);
    zc_gauges_complete(gauges, engine, &figures);
    return figures;
}

/* Perfetto wants numbers that no other thread or process has. */
static int thread_of(const zc_gauges *gauges, int track) {
    return 1000000 + gauges->rank * ZC_TRACK_COUNT + track;
}

void zc_gauges_start_trace(zc_gauges *gauges) {
    static const char *const names[ZC_TRACK_COUNT] = {"param-owner",    "grad-bucketer", "optimizer", "swapper",
                                                      "pipeline-stage", "sequencer",     "host",      "stream",
                                                      "update",         "disk"};
    pthread_mutex_lock(&gauges->lock);
    zc_text_free(&gauges->trace);
    zc_text_printf(&gauges->trace,
                   "{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"rank %d\"}},\n",
                   gauges->rank + 1, gauges->rank);
    for (int track = 0; track < ZC_TRACK_COUNT; track++)
        zc_text_printf(&gauges->trace,
                       "{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":\"%s\"}},\n",
                       gauges->rank + 1, thread_of(gauges, track), names[track]);
    pthread_mutex_unlock(&gauges->lock);
    gauges->traces = true;
}

void zc_gauges_trace(zc_gauges *gauges, int track, const char *name, double start, double seconds) {
    if (!gauges->traces)
        return;
    long long begin = llround(1e6 * (start + gauges->calendar_offset)),
              end = llround(1e6 * (start + seconds + gauges->calendar_offset));
    pthread_mutex_lock(&gauges->lock);
    if (gauges->trace.length < LONGEST_TRACE) {
        zc_text_printf(&gauges->trace,
                       "{\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"ts\":%lld,\"dur\":%lld,\"name\":", gauges->rank + 1,
                       thread_of(gauges, track), begin, end - begin);
        zc_text_append_json(&gauges->trace, name);
        zc_text_printf(&gauges->trace, "},\n");
    }
    pthread_mutex_unlock(&gauges->lock);
}

zc_text zc_gauges_take_trace(zc_gauges *gauges) {
    pthread_mutex_lock(&gauges->lock);
    zc_text trace = gauges->trace;
    gauges->trace = (zc_text){0};
    pthread_mutex_unlock(&gauges->lock);
    return trace;
}
