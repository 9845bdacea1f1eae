#include "bench/cluster_model/package.hpp"

#include <algorithm>

#include "bench/cluster_model/memory.hpp"
#include "bench/cluster_model/trace.hpp"

namespace model {

constexpr int NO_UNIT = -1, GROUP = 1;
/* The numbers that ranks compare before a step. */
constexpr size_t ROUND_NUMBERS = 13;

void check(zc_status status) {
    if (status != ZC_OK)
        fail("%s", zc_last_error());
}

/* A call from Python, with the hooks and the bookkeeping around it. */
#define CALL(name, subject, ...)                      \
    do {                                              \
        Time start = now();                           \
        spend(costs.package_call);                    \
        check(zc_##name(__VA_ARGS__));                \
        trace(this_rank(), 0, #name, start, subject); \
    } while (0)

static zc_model *declare(const Llama &llama) {
    zc_model *declared;
    check(zc_model_new(&declared));
    check(zc_model_average_in_update(declared));
    check(zc_model_promise(declared, ZC_PUTS_GRADIENTS));
    check(zc_model_add_group(declared, -1, -1, nullptr));
    for (const std::string &unit : llama.units)
        check(zc_model_add_unit(declared, unit.c_str(), nullptr));
    for (const Tensor &tensor : llama.tensors) {
        zc_tensor_spec spec = {sizeof spec, tensor.name.c_str(), tensor.unit, GROUP, 2, {tensor.rows, tensor.columns}};
        check(zc_model_add_tensor(declared, &spec, nullptr));
    }
    return declared;
}

Package::Package(zc_world *joined, const zc_config *config, const Llama &trained)
    : world(joined), llama(trained), sharded(trained.units.size()) {
    zc_model *declared = declare(llama);
    check(zc_engine_new(world, config, declared, &engine));
    zc_model_destroy(&declared);
    size_t largest = 0;
    for (int tensor = 0; tensor < (int)llama.tensors.size(); tensor++) {
        zc_tensor_spec spec = {sizeof spec};
        check(zc_tensor_describe(engine, tensor, &spec));
        dtype = spec.dtype;
        size_t bytes = (size_t)(spec.shape[0] * spec.shape[1]) * (dtype == ZC_F32 ? 4 : 2);
        if (!spec.resident)
            sharded[(size_t)spec.unit].push_back(tensor);
        largest = std::max(largest, bytes);
    }
    scratch = reserve(largest, Place::DEVICE);
    pinned_loss = reserve(sizeof(float), Place::PINNED);
}

/* The package holds one unit at a time, and turns to the next in one call. */
void Package::switch_unit(int wanted) {
    if (acquired == wanted)
        return;
    Time start = now();
    spend(costs.package_call);
    if (acquired != NO_UNIT)
        check(zc_release(engine, acquired, nullptr));
    if (wanted != NO_UNIT) {
        check(zc_acquire(engine, wanted, nullptr));
        const void *weights;
        for (int tensor : sharded[(size_t)wanted])
            check(zc_weights(engine, tensor, &weights));
    }
    trace(this_rank(), 0, "switch_unit", start, acquired = wanted);
}

void Package::load(int tensor) {
    int unit = llama.tensors[(size_t)tensor].unit;
    if (std::count(sharded[(size_t)unit].begin(), sharded[(size_t)unit].end(), tensor))
        switch_unit(unit);
}

/* A layer is gathered as its forward begins, and any other unit when one of its sharded weights is used. */
void Package::forward() {
    for (const Use &use : llama.uses) {
        int unit = llama.tensors[(size_t)use.tensor].unit;
        if (use.is_in_layer && !sharded[(size_t)unit].empty())
            switch_unit(unit);
        load(use.tensor);
        compute(use, false);
    }
}

void Package::backward() {
    zc_backward_seed(engine);
    cudaMemcpyAsync(pinned_loss, scratch, sizeof(float), cudaMemcpyDefault, nullptr);
    cudaEventCreateWithFlags(&losses.emplace_back(), cudaEventDisableTiming);
    cudaEventRecord(losses.back(), nullptr);
    for (auto use = llama.uses.rbegin(); use != llama.uses.rend(); use++) {
        if (use->is_saved)
            load(use->tensor);
        compute(*use, true);
        if (use->is_first)
            CALL(grad_put, use->tensor, engine, use->tensor, scratch, dtype, nullptr);
    }
    CALL(end_backward, -1, engine, nullptr);
}

bool Package::step() {
    zc_engine_info info = {sizeof info};
    check(zc_engine_describe(engine, &info));
    if (info.window_ends) {
        int64_t round[ROUND_NUMBERS] = {};
        CALL(all_reduce, -1, world, round, ROUND_NUMBERS, ZC_I64, ZC_MAX);
        for (; !losses.empty(); losses.pop_back()) {
            cudaEventSynchronize(losses.back());
            cudaEventDestroy(losses.back());
            CALL(report_loss, -1, engine, 0);
        }
        CALL(report_work, -1, engine, 0, 0, 0);
        CALL(set_lr, -1, engine, GROUP, 1e-4);
        CALL(set_decays, -1, engine, GROUP, 0.01, 0.9, 0.999);
    }
    switch_unit(NO_UNIT);
    zc_step_report report = {sizeof report};
    CALL(step, -1, engine, &report, nullptr);
    if (report.boundary && report.skipped)
        fail("a step was skipped: the norm must have come from memory that no modelled kernel has cleared");
    return report.boundary;
}

} // namespace model
