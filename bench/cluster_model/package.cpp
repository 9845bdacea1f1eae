#include "bench/cluster_model/package.hpp"

#include "bench/cluster_model/memory.hpp"
#include "bench/cluster_model/streams.hpp"
#include "bench/cluster_model/trace.hpp"

namespace model {

constexpr int ROOT = 0, GROUP = 1;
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
    check(zc_model_add_group(declared, -1, -1, nullptr));
    for (int unit = 0; unit < llama.units; unit++)
        check(
            zc_model_add_unit(declared, unit ? ("model.layers." + std::to_string(unit - 1)).c_str() : "root", nullptr));
    for (const Tensor &tensor : llama.tensors) {
        zc_tensor_spec spec = {sizeof spec, tensor.name.c_str(), tensor.unit, GROUP, 2, {tensor.rows, tensor.columns}};
        check(zc_model_add_tensor(declared, &spec, nullptr));
    }
    return declared;
}

Package::Package(zc_world *joined, const zc_config *config, const Llama &trained) : world(joined), llama(trained) {
    zc_model *declared = declare(llama);
    check(zc_engine_new(world, config, declared, &engine));
    zc_model_destroy(&declared);
    size_t largest = 0;
    for (int tensor = 0; tensor < (int)llama.tensors.size(); tensor++) {
        zc_tensor_spec spec = {sizeof spec};
        check(zc_tensor_describe(engine, tensor, &spec));
        dtype = spec.dtype;
        size_t bytes = (size_t)(spec.shape[0] * spec.shape[1]) * (dtype == ZC_F32 ? 4 : 2);
        slots.push_back({spec.resident ? Home::RESIDENT : Home::SHARDED, bytes, nullptr});
        largest = std::max(largest, bytes);
    }
    scratch = reserve(largest, Place::DEVICE);
}

/* The package holds one unit at a time. The root is in use for all of forward, so it is copied out of the pool. */
void Package::release() {
    for (size_t tensor = 0; tensor < slots.size(); tensor++) {
        Slot &slot = slots[tensor];
        bool is_needed = is_in_forward && llama.tensors[tensor].unit == ROOT;
        if (slot.home == Home::POOL && is_needed) {
            spend(costs.package_call);
            cudaMemcpyAsync(scratch, slot.weights, slot.bytes, cudaMemcpyDefault, nullptr);
            slot.home = Home::COPY;
            peak_copied_bytes = std::max(peak_copied_bytes, copied_bytes += (double)slot.bytes);
        } else if (slot.home != Home::RESIDENT && !is_needed) {
            copied_bytes -= slot.home == Home::COPY ? (double)slot.bytes : 0;
            slot.home = Home::SHARDED;
        }
    }
    if (acquired >= 0)
        CALL(release, acquired, engine, acquired, nullptr);
    acquired = -1;
}

void Package::load(int tensor) {
    Slot &slot = slots[(size_t)tensor];
    int unit = llama.tensors[(size_t)tensor].unit;
    if (slot.home != Home::SHARDED)
        return;
    if (acquired != unit) {
        release();
        CALL(acquire, unit, engine, unit, nullptr);
        acquired = unit;
    }
    CALL(weights, tensor, engine, tensor, &slot.weights);
    slot.home = Home::POOL;
}

void Package::enter(int unit) {
    for (size_t tensor = 0; tensor < slots.size(); tensor++)
        if (llama.tensors[tensor].unit == unit)
            load((int)tensor);
}

void Package::forward() {
    is_in_forward = true;
    enter(ROOT);
    int entered = ROOT;
    for (const Use &use : llama.uses) {
        if (int unit = llama.tensors[(size_t)use.tensor].unit; unit > entered)
            enter(entered = unit);
        compute(use, false);
    }
    is_in_forward = false;
}

void Package::backward() {
    zc_backward_seed(engine);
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
        for (int64_t i = 0; i < info.accumulation_steps; i++) {
            float loss;
            cudaMemcpyAsync(&loss, scratch, sizeof loss, cudaMemcpyDefault, nullptr);
            CALL(report_loss, -1, engine, loss);
        }
        CALL(set_lr, -1, engine, GROUP, 1e-4);
        CALL(set_decays, -1, engine, GROUP, 0.01, 0.9, 0.999);
    }
    release();
    zc_step_report report = {sizeof report};
    CALL(step, -1, engine, &report, nullptr);
    if (report.boundary && report.skipped)
        fail("a step was skipped: the norm must have come from memory that no modelled kernel has cleared");
    return report.boundary;
}

} // namespace model
