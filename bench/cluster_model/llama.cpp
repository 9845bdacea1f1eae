#include "bench/cluster_model/llama.hpp"

#include "bench/cluster_model/streams.hpp"

namespace model {

const Shape *find_shape(const std::string &name) {
    static const Shape shapes[] = {{"1B", 16, 2048, 8192, 32, 8, 128256, true, 0.076},
                                   {"8B", 32, 4096, 14336, 32, 8, 128256, false, 0.440},
                                   {"tiny", 3, 32, 64, 4, 2, 100, false, 0.003},
                                   {"tiny-tied", 3, 32, 64, 4, 2, 100, true, 0.003}};
    for (const Shape &shape : shapes)
        if (name == shape.name)
            return &shape;
    return nullptr;
}

Llama::Llama(const Shape &shape) : units{"model.embed_tokens"} {
    int64_t width = shape.width, keys = width / shape.heads * shape.kv_heads;
    auto add = [&](const std::string &module, int unit, int64_t rows, int64_t columns) {
        tensors.push_back({module + ".weight", unit, rows, columns});
        return (int)tensors.size() - 1;
    };
    /* A product takes time in proportion to its matrix. Attention's own time is spread over them. */
    auto use = [&](int tensor, bool is_in_layer) {
        const Tensor &its = tensors[(size_t)tensor];
        uses.push_back({tensor, its.columns > 1 ? (double)(its.rows * its.columns) : 0, true, true, is_in_layer});
    };
    int embedding = add(units[0], 0, shape.vocabulary, width);
    int last_norm = shape.is_tied ? add("model.norm", 0, width, 1) : -1, head = embedding;
    uses.push_back({embedding, 0, false, true, false});
    for (int unit = 1; unit <= shape.layers; unit++) {
        std::string layer = units.emplace_back("model.layers." + std::to_string(unit - 1));
        int q = add(layer + ".self_attn.q_proj", unit, width, width);
        int k = add(layer + ".self_attn.k_proj", unit, keys, width);
        int v = add(layer + ".self_attn.v_proj", unit, keys, width);
        int o = add(layer + ".self_attn.o_proj", unit, width, width);
        int gate = add(layer + ".mlp.gate_proj", unit, shape.mlp_width, width);
        int up = add(layer + ".mlp.up_proj", unit, shape.mlp_width, width);
        int down = add(layer + ".mlp.down_proj", unit, width, shape.mlp_width);
        int first_norm = add(layer + ".input_layernorm", unit, width, 1);
        int second_norm = add(layer + ".post_attention_layernorm", unit, width, 1);
        for (int tensor : {first_norm, q, k, v, o, second_norm, gate, up, down})
            use(tensor, true);
    }
    if (!shape.is_tied) {
        last_norm = add("model.norm", (int)units.size(), width, 1);
        head = add("lm_head", (int)units.size(), shape.vocabulary, width);
        units.emplace_back("lm_head");
    }
    use(last_norm, false);
    use(head, false);
    uses.back().is_first = !shape.is_tied;
    double elements = 0;
    for (const Use &its : uses)
        elements += its.seconds;
    for (Use &its : uses)
        its.seconds *= shape.pass_s / 3 / elements;
}

static void launch_part(const char *name, double launches, double duration, double bandwidth_share) {
    Work work = work_on(DEVICE_MEMORY, duration * bandwidth_share * costs.device_memory);
    work.least_s = duration;
    spend(launches * costs.launch);
    if (duration > 0)
        enqueue_work(nullptr, name, work);
}

/* Two kernels stand for all of a module's: the products, and those that memory bounds. */
void compute(const Use &use, bool is_backward) {
    double launches = is_backward ? costs.backward_launches : costs.forward_launches;
    double duration = use.seconds * (is_backward ? 2 : 1), bound = duration * costs.memory_bound_share;
    launch_part(is_backward ? "backward, products" : "forward, products", launches / 2, duration - bound,
                costs.product_bandwidth_share);
    launch_part(is_backward ? "backward, the rest" : "forward, the rest", launches / 2, bound, 1);
}

} // namespace model
