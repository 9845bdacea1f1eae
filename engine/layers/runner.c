#include "engine/layers/runner.h"

#include <stdlib.h>

#include "engine/arenas.h"
#include "engine/layers/flows.h"

static void free_cells(zc_runner *runner) {
    for (size_t i = 0; i < runner->cell_count; i++) {
        zc_flow_drop(runner, &runner->cells[i].flows[0]);
        zc_flow_drop(runner, &runner->cells[i].flows[1]);
    }
    free(runner->cells);
    free(runner->acquires);
    runner->cells = NULL;
    runner->acquires = NULL;
    runner->cell_count = 0;
}

void zc_runner_free(zc_engine *engine) {
    zc_runner *runner = engine->runner;
    if (!runner)
        return;
    zc_flow_drop(runner, &runner->emitted);
    free_cells(runner);
    zc_pool_empty(&runner->pool);
    zc_pool_empty(&runner->pinned);
    zc_lists_free(&runner->lists[0]);
    zc_lists_free(&runner->lists[1]);
    free(runner);
    engine->runner = NULL;
}

zc_tiers zc_runner_bytes(const zc_engine *engine) {
    return engine->runner ? (zc_tiers){engine->runner->pool.bytes, engine->runner->pinned.bytes} : (zc_tiers){0};
}

static zc_status make_lists(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_lists *lists) {
    if (lists->starts && lists->micro_batches == micro_batches)
        return ZC_OK;
    zc_lists_free(lists);
    zc_status status = zc_lists_make(pipeline, micro_batches, trains, lists);
    if (status == ZC_OK)
        status = zc_lists_check(pipeline, lists, NULL);
    if (status != ZC_OK)
        zc_lists_free(lists);
    return status;
}

zc_status zc_runner_prepare(zc_engine *engine, int micro_batches, bool trains, void *stream) {
    if (!engine->core.model->layered)
        return ZC_FAIL(ZC_ERR_USAGE, "%s needs a model with layers; see zc_model_set_layers", engine->core.world->call);
    if (trains && (engine->micro_batches || zc_gradients_any(&engine->gradients)))
        return ZC_FAIL(ZC_ERR_USAGE, "zc_train_batch runs a whole window, and one has begun already");
    ZC_TRY(trains ? zc_core_check_trains(&engine->core) : ZC_OK);
    ZC_TRY(zc_core_check_present(&engine->core, trains ? ZC_ALL_STATES : ZC_MODEL_WEIGHTS));
    ZC_TRY(zc_units_check_released(&engine->units));
    ZC_TRY(zc_arena_restore(&engine->core, ZC_ARENA_GATHERED));
    if (!engine->runner && !(engine->runner = calloc(1, sizeof *engine->runner)))
        return ZC_NO_MEMORY();
    zc_runner *runner = engine->runner;
    runner->engine = engine;
    runner->pool.world = runner->pinned.world = engine->core.world;
    runner->pinned.is_pinned = true;
    runner->stream = stream;
    ZC_TRY(make_lists(&engine->core.plan->pipeline, micro_batches, trains, &runner->lists[trains]));
    const size_t *starts = runner->lists[trains].starts + engine->core.plan->pipe_stage;
    size_t cells = (size_t)micro_batches * ((size_t)engine->core.model->unit_count + 1);
    free_cells(runner);
    runner->cells = calloc(cells, sizeof *runner->cells);
    runner->acquires = calloc(starts[1] - starts[0], sizeof *runner->acquires);
    runner->cell_count = runner->cells ? cells : 0;
    return runner->cells && runner->acquires ? ZC_OK : ZC_NO_MEMORY();
}
