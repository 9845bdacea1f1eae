#include "engine/records.h"

#include <stdlib.h>

#include "engine/trace_file.h"
#include "engine/world/agreement.h"

#define SERIES "Train/Samples/"

static zc_status open_files(zc_records *records) {
    const zc_settings *settings = &records->core->settings;
    const zc_series_settings *wanted[] = {&settings->tensorboard, &settings->csv};
    if (settings->trace_file[0] && records->core->world->gauges.traces)
        return ZC_FAIL(ZC_ERR_INPUT, "zerocast.trace.file is set, but another engine of this world is being traced");
    if (records->core->world->place.rank)
        return ZC_OK;
    for (size_t i = 0; i < ZC_COUNT_OF(wanted); i++)
        if (wanted[i]->enabled && zc_series_open(wanted[i]->folder, wanted[i]->job, i == 0,
                                                 &records->series[records->series_count++]) != ZC_OK)
            return ZC_FAIL(ZC_ERR_INPUT, "for %s: %s", i ? "csv_monitor" : "tensorboard", zc_last_error());
    return settings->trace_file[0] ? zc_trace_file_start(settings->trace_file, 0) : ZC_OK;
}

zc_status zc_records_open(zc_records *records, const zc_core *core) {
    *records = (zc_records){core};
    ZC_TRY(zc_agree_on_status(records->core->world, open_files(records)));
    if (records->core->settings.trace_file[0]) {
        /* Only now, so that a trace which rank 0 refuses leaves no parts. */
        int rank = records->core->world->place.rank;
        ZC_TRY(zc_agree_on_status(records->core->world,
                                  rank ? zc_trace_file_start(records->core->settings.trace_file, rank) : ZC_OK));
        records->steps_to_trace = records->core->settings.trace_steps;
        zc_gauges_start_trace(&records->core->world->gauges);
    }
    return ZC_OK;
}

static void flush_trace(zc_records *records) {
    zc_text events = zc_gauges_take_trace(&records->core->world->gauges);
    if (!records->trace_has_failed &&
        zc_trace_file_append(records->core->settings.trace_file, records->core->world->place.rank, &events) != ZC_OK) {
        records->trace_has_failed = true;
        zc_log("warning: the trace ends here: %s", zc_last_error());
    }
    zc_text_free(&events);
}

zc_status zc_records_close(zc_records *records) {
    if (!records->steps_to_trace)
        return ZC_OK;
    const zc_world_options *place = &records->core->world->place;
    records->steps_to_trace = 0;
    /* The update may still be running, and a GPU's times come late. */
    ZC_TRY(zc_run_request(records->core->world, (zc_request){.drains = true}));
    records->core->world->gauges.traces = false;
    flush_trace(records);
    ZC_TRY(zc_call_together(records->core->world, ZC_TASK_BARRIER, 1, (zc_request){0}));
    if (place->rank == 0 && !records->trace_has_failed &&
        zc_trace_file_finish(records->core->settings.trace_file, place->world_size) != ZC_OK)
        zc_log("warning: the trace is not whole: %s", zc_last_error());
    return ZC_OK;
}

static void append_points(zc_records *records, uint64_t samples, const zc_point *points, size_t count) {
    for (int i = records->series_count - 1; i >= 0; i--) {
        if (zc_series_append(&records->series[i], samples, points, count) != ZC_OK) {
            zc_log("warning: the series end here: %s", zc_last_error());
            records->series[i] = records->series[--records->series_count];
        }
    }
}

static void add_phases(zc_records *records, const zc_figures *f) {
    const zc_point points[] = {{SERIES "elapsed_time_ms_forward", 1000 * f->forward_s},
                               {SERIES "elapsed_time_ms_backward", 1000 * (f->backward_s + f->waiting_s)},
                               {SERIES "elapsed_time_ms_backward_inner", 1000 * f->backward_s},
                               {SERIES "elapsed_time_ms_backward_allreduce", 1000 * f->waiting_s},
                               {SERIES "elapsed_time_ms_step", 1000 * f->update_s}};
    append_points(records, f->samples, points, ZC_COUNT_OF(points));
    zc_log("step %llu took %.1f ms: forward %.1f, backward %.1f, update %.1f, waiting %.1f",
           (unsigned long long)f->step, 1000 * f->step_s, 1000 * f->forward_s, 1000 * f->backward_s, 1000 * f->update_s,
           1000 * f->waiting_s);
}

zc_status zc_records_add_step(zc_records *records, const zc_figures *figures, double next_lr, bool has_loss) {
    zc_point points[3] = {{SERIES "lr", next_lr}};
    size_t count = 1;
    if (has_loss)
        points[count++] = (zc_point){SERIES "train_loss", figures->loss};
    if (records->core->settings.fp16)
        points[count++] = (zc_point){SERIES "loss_scale", figures->loss_scale};
    append_points(records, figures->samples, points, count);
    if (records->core->settings.logs_phases && records->core->world->place.rank == 0)
        add_phases(records, figures);
    if (records->steps_to_trace <= 1)
        return zc_records_close(records);
    records->steps_to_trace--;
    flush_trace(records);
    return ZC_OK;
}

void zc_records_add_evaluation(zc_records *records, uint64_t samples, double loss) {
    if (!isnan(loss))
        append_points(records, samples, &(zc_point){SERIES "eval_loss", loss}, 1);
}
