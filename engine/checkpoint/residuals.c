/* Only the sum of the replicas' residuals matters. So each takes those of the files whose number is its own, modulo
 * the replicas; on the layout that saved them, that is the one it wrote. */
#include "engine/checkpoint/residuals.h"

#include <stdlib.h>

const float *zc_residual_of(const zc_core *core, int tensor) {
    const zc_bucket *bucket = zc_plan_bucket_of(core->plan, tensor);
    const float *residuals = core->context.arenas[ZC_ARENA_RESIDUALS];
    return residuals && bucket->trainable && bucket->pipe_stage == core->plan->pipe_stage
               ? residuals + core->plan->reductions[bucket->first_reduction].whole_at + bucket->buffer_at +
                     core->plan->places[tensor].at
               : NULL;
}

/* `total` has room for the tensor twice, or is NULL. */
static zc_status add_up(const zc_core *core, zc_checkpoint *checkpoint, const zc_tensor *tensor, float *total) {
    for (int64_t file = (core->context.rank % core->plan->stage_ranks); file < checkpoint->manifest.file_count;
         file += core->plan->stage_ranks) {
        const zc_safetensors *contents;
        ZC_TRY(zc_checkpoint_contents(checkpoint, file, &contents));
        const zc_stored *entry = zc_safetensors_find(contents, zc_residual_name(tensor->spec.name).text);
        if (!entry || entry->bytes != tensor->count * sizeof(float))
            continue;
        ZC_TRY(
            zc_checkpoint_read_bytes(checkpoint, file, entry->at, entry->bytes, total ? total + tensor->count : NULL));
        for (size_t i = 0; total && i < tensor->count; i++)
            total[i] += total[tensor->count + i];
    }
    return ZC_OK;
}

zc_status zc_residuals_load(const zc_core *core, zc_checkpoint *checkpoint, bool stores) {
    zc_device *device = core->world->device;
    zc_stream *stream = core->world->streams.uploads;
    for (int i = 0; i < core->model->tensor_count; i++) {
        const zc_tensor *tensor = &core->model->tensors[i];
        if (!zc_residual_of(core, i))
            continue;
        float *total = stores ? calloc(2 * tensor->count + 1, sizeof *total) : NULL;
        zc_status status = total || !stores ? add_up(core, checkpoint, tensor, total) : ZC_NO_MEMORY();
        if (status == ZC_OK && stores) {
            device->convert(device, stream, (float *)zc_residual_of(core, i), ZC_F32, total, ZC_F32, tensor->count);
            zc_stream_drain(stream);
        }
        free(total);
        ZC_TRY(status);
    }
    return ZC_OK;
}
