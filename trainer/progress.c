#include "trainer/progress.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/text.h"

#define TERMINAL_PERIOD_S 0.1
#define FILE_PERIOD_S 2.0
#define NEWEST_STEP_WEIGHT 0.1

static zc_label json_number(double value) {
    return isfinite(value) ? zc_number_label(value) : (zc_label){"null"};
}

static void append_text(zc_text *line, const char *key, const char *text) {
    zc_text_printf(line, ",\"%s\":%s", key, text ? "" : "null");
    if (text)
        zc_text_append_json(line, text);
}

void zc_progress_start(zc_progress *progress, const int64_t *pids, const zc_world_info *place,
                       const zc_recovery *recovery) {
    zc_text line = {0};
    if (recovery)
        zc_text_printf(&line, "{\"event\":\"recover\",\"step\":%llu,\"pids\":[", (unsigned long long)recovery->steps);
    else
        zc_text_printf(&line, "{\"event\":\"start\",\"pids\":[");
    for (int rank = 0; rank < place->world_size; rank++)
        zc_text_printf(&line, "%s%lld", rank ? "," : "", (long long)pids[rank]);
    zc_text_printf(&line, "]");
    append_text(&line, "monitor", place->monitor);
    if (place->join)
        append_text(&line, "join", place->join);
    if (recovery)
        append_text(&line, "checkpoint", recovery->checkpoint);
    zc_text_printf(&line, "}");
    zc_event_log_add(&progress->log, &line);
}

static void show(zc_progress *progress, int64_t step, double loss) {
    bool terminal = isatty(STDOUT_FILENO);
    double now = zc_now();
    if (step < progress->steps && now - progress->shown_at < (terminal ? TERMINAL_PERIOD_S : FILE_PERIOD_S))
        return;
    long long left = llround(fmin(1e15, (double)(progress->steps - step) * progress->typical_s));
    printf("%sstep %lld/%lld  loss %.4f  %.0f tokens/s  %lld:%02lld left%s", terminal ? "\r" : "", (long long)step,
           (long long)progress->steps, loss, progress->tokens_per_step / progress->typical_s, left / 60, left % 60,
           terminal ? "\033[K" : "\n");
    fflush(stdout);
    progress->shown_at = now;
    progress->line_is_open = terminal;
}

void zc_progress_step(zc_progress *progress, const zc_step_report *report, double loss, double seconds) {
    /* The first step pays for one-time work, so the second replaces it. */
    progress->typical_s += (seconds - progress->typical_s) * (++progress->timed_steps <= 2 ? 1 : NEWEST_STEP_WEIGHT);
    show(progress, (int64_t)report->steps, loss);
    zc_text line = {0};
    zc_text_printf(&line,
                   "{\"event\":\"step\",\"step\":%llu,\"loss\":%s,\"grad_norm\":%s,\"lr\":%s,\"step_ms\":%.3f,"
                   "\"skipped\":%s,\"loss_scale\":%s}",
                   (unsigned long long)report->steps, json_number(loss).text, json_number(report->grad_norm).text,
                   json_number(report->lr).text, 1000 * seconds, report->skipped ? "true" : "false",
                   json_number(report->loss_scale).text);
    zc_event_log_add(&progress->log, &line);
}

void zc_progress_saved(zc_progress *progress, uint64_t step) {
    zc_text line = {0};
    zc_text_printf(&line, "{\"event\":\"saved\",\"step\":%llu}", (unsigned long long)step);
    zc_event_log_add(&progress->log, &line);
}

void zc_progress_pause(zc_progress *progress) {
    if (progress->line_is_open)
        printf("\n");
    progress->line_is_open = false;
    fflush(stdout);
}

void zc_progress_end(zc_progress *progress, uint64_t weights_hash) {
    printf("weights_hash %016llx\n", (unsigned long long)weights_hash);
    zc_text line = {0};
    zc_text_printf(&line, "{\"event\":\"end\",\"weights_hash\":\"%016llx\"}", (unsigned long long)weights_hash);
    zc_event_log_add(&progress->log, &line);
}
