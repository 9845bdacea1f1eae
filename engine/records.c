/* What a config asks to have written down. A file that fails during training costs a warning, and not the run. */
#include <stdlib.h>

#include "engine/engine.h"
#include "engine/trace_file.h"
#include "storage/series.h"

#define SERIES "Train/Samples/"

struct zc_records {
    zc_series series[2];
    int series_count;
    int64_t steps_to_trace;
    bool trace_has_failed;
};

static zc_status open_files(zc_engine *engine) {
    const zc_settings *settings = &engine->settings;
    const zc_series_settings *wishes[] = {&settings->tensorboard, &settings->csv};
    zc_records *records = engine->records = calloc(1, sizeof *records);
    if (!records)
        return ZC_NO_MEMORY();
    if (settings->trace_file[0] && engine->world->gauges.traces)
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.trace.file is set, but another engine of this world is being traced");
    if (engine->world->place.rank)
        return ZC_OK;
    for (size_t i = 0; i < ZC_COUNT_OF(wishes); i++)
        if (wishes[i]->enabled && zc_series_open(wishes[i]->folder, wishes[i]->job, i == 0,
                                                 &records->series[records->series_count++]) != ZC_OK)
            return ZC_FAIL(ZC_ERR_INPUT, "for %s: %s", i ? "csv_monitor" : "tensorboard", zc_last_error());
    return settings->trace_file[0] ? zc_trace_file_start(settings->trace_file, 0) : ZC_OK;
}

zc_status zc_records_open(zc_engine *engine) {
    ZC_TRY(zc_agree_on_status(engine->world, open_files(engine)));
    if (engine->settings.trace_file[0]) {
        /* Only now, so that a trace which rank 0 refuses leaves no parts. */
        int rank = engine->world->place.rank;
        ZC_TRY(
            zc_agree_on_status(engine->world, rank ? zc_trace_file_start(engine->settings.trace_file, rank) : ZC_OK));
        engine->records->steps_to_trace = engine->settings.trace_steps;
        zc_gauges_start_trace(&engine->world->gauges);
    }
    return ZC_OK;
}

static void flush_trace(const zc_engine *engine) {
    zc_text events = zc_gauges_take_trace(&engine->world->gauges);
    if (!engine->records->trace_has_failed &&
        zc_trace_file_append(engine->settings.trace_file, engine->world->place.rank, &events) != ZC_OK) {
        engine->records->trace_has_failed = true;
        zc_log("warning: the trace ends here: %s", zc_last_error());
    }
    zc_text_free(&events);
}

zc_status zc_records_close(zc_engine *engine) {
    const zc_world_options *place = &engine->world->place;
    if (!engine->records || !engine->records->steps_to_trace)
        return ZC_OK;
    engine->records->steps_to_trace = 0;
    engine->world->gauges.traces = false;
    flush_trace(engine);
    ZC_TRY(zc_meet(engine->world, ZC_TASK_BARRIER, 1, (zc_errand){0}));
    if (place->rank == 0 && !engine->records->trace_has_failed &&
        zc_trace_file_finish(engine->settings.trace_file, place->world_size) != ZC_OK)
        zc_log("warning: the trace is not whole: %s", zc_last_error());
    return ZC_OK;
}

static void append_points(const zc_engine *engine, const zc_point *points, size_t count) {
    zc_records *records = engine->records;
    for (int i = records->series_count - 1; i >= 0; i--) {
        if (zc_series_append(&records->series[i], engine->samples, points, count) != ZC_OK) {
            zc_log("warning: the series end here: %s", zc_last_error());
            records->series[i] = records->series[--records->series_count];
        }
    }
}

static void add_phases(const zc_engine *engine, const zc_figures *f) {
    const zc_point points[] = {{SERIES "elapsed_time_ms_forward", 1000 * f->forward_s},
                               {SERIES "elapsed_time_ms_backward", 1000 * (f->backward_s + f->waiting_s)},
                               {SERIES "elapsed_time_ms_backward_inner", 1000 * f->backward_s},
                               {SERIES "elapsed_time_ms_backward_allreduce", 1000 * f->waiting_s},
                               {SERIES "elapsed_time_ms_step", 1000 * f->update_s}};
    append_points(engine, points, ZC_COUNT_OF(points));
    zc_log("step %llu took %.1f ms: forward %.1f, backward %.1f, update %.1f, waiting %.1f",
           (unsigned long long)f->step, 1000 * f->step_s, 1000 * f->forward_s, 1000 * f->backward_s, 1000 * f->update_s,
           1000 * f->waiting_s);
}

zc_status zc_records_add_step(zc_engine *engine, const zc_figures *figures) {
    zc_point points[3] = {{SERIES "lr", engine->ledger.groups[engine->shown_group].lr}};
    size_t count = 1;
    if (engine->ledger.loss.ranks)
        points[count++] = (zc_point){SERIES "train_loss", figures->loss};
    if (engine->settings.fp16)
        points[count++] = (zc_point){SERIES "loss_scale", figures->loss_scale};
    append_points(engine, points, count);
    if (engine->settings.logs_phases && engine->world->place.rank == 0)
        add_phases(engine, figures);
    if (engine->records->steps_to_trace <= 1)
        return zc_records_close(engine);
    engine->records->steps_to_trace--;
    flush_trace(engine);
    return ZC_OK;
}

void zc_records_add_evaluation(zc_engine *engine, double loss) {
    if (!isnan(loss))
        append_points(engine, &(zc_point){SERIES "eval_loss", loss}, 1);
}
