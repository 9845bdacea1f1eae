#include "trainer/gpt2.h"

#include <string.h>

zc_status zc_gpt2_new(const zc_shape *shape, zc_gpt2_way way, zc_world *world, zc_engine *engine, zc_gpt2 **gpt2) {
    zc_world_info place = {.size = sizeof place};
    ZC_TRY(zc_world_describe(world, &place));
#ifdef ZC_HAS_CUDA
    if (strcmp(place.device, "cuda") == 0)
        return zc_gpt2_new_on_cuda(shape, way, engine, place.device_index, gpt2);
#endif
    return zc_gpt2_new_on_cpu(shape, way, engine, place.threads, gpt2);
}

zc_status zc_gpt2_linear(const zc_shape *shape, zc_engine *engine, int half, int role, size_t rows, zc_linear *layer) {
    bool head = half == 2 * shape->layers;
    size_t width = (size_t)shape->width, outputs = head ? (size_t)shape->vocabulary : (half % 2 ? 4 : 3) * width;
    *layer = role == ZC_IN_MATRIX ? (zc_linear){rows, width, outputs, NULL, head}
                                  : (zc_linear){rows, (half % 2 ? 4 : 1) * width, width, NULL, false};
    return zc_weights(engine, zc_half_tensor(half, role), &layer->weights);
}
