#include "bench/cluster_model/job.hpp"

#include <cstdio>
#include <cstring>
#include <map>

#include "bench/cluster_model/package.hpp"
#include "bench/cluster_model/streams.hpp"

namespace model {

/* Simulated seconds. A wait that never ends polls all the while, and would take long to reach the usual limit. */
constexpr double LONGEST_WAIT_S = 60;

namespace {

/* Each is the largest of any rank. */
using Figures = std::map<std::string, double>;

/* A step is timed from the end of one backward pass on the GPU to that of a later one, so that it does not matter
 * how much of the update runs under the next forward. */
struct Milestone {
    std::shared_ptr<Point> backward_end;
    Counts counts;
};

} // namespace

static zc_config *make_config(const Job &job) {
    zc_config *config;
    check(zc_config_parse(R"({"optimizer": {"type": "AdamW"}, "gradient_clipping": 1, "bf16": {"enabled": true},
                              "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})",
                          &config));
    for (const auto &[key, value] : job.settings)
        check(zc_config_set(config, key.c_str(), value.c_str()));
    check(zc_config_suggest(config, "zerocast.shortcuts", "false"));
    check(zc_config_suggest(config, "zerocast.hidden_size", std::to_string(job.shape.width).c_str()));
    static char resolved[1 << 16];
    check(zc_config_describe(config, job.ranks, resolved, sizeof resolved));
    if (strstr(resolved, "\"nvme\""))
        fail("the model has no disks; offload to cpu");
    return config;
}

static zc_world *join(int rank, int ranks) {
    zc_world_options options = {sizeof options, rank, ranks};
    options.local_size = std::min(ranks, (int)costs.node_gpus);
    options.local_rank = rank % options.local_size;
    options.address = "127.0.0.1";
    options.threads = 1; /* memory bounds the CPU's kernels, so more would gain nothing */
    options.op_timeout_s = LONGEST_WAIT_S;
    options.device = "cuda";
    options.monitor = "off";
    zc_world *world;
    check(zc_world_join(&options, &world));
    return world;
}

static double time_passes_alone(const Llama &llama) {
    Time start = now();
    for (const Use &use : llama.uses)
        compute(use, false);
    for (auto use = llama.uses.rbegin(); use != llama.uses.rend(); use++)
        compute(*use, true);
    cudaStreamSynchronize(nullptr);
    return seconds(now() - start);
}

static Milestone train(Package &package, int steps) {
    std::shared_ptr<Point> backward_end;
    for (int step = 0; step < steps; step += package.step()) {
        package.forward();
        package.backward();
        backward_end = enqueue_point(nullptr);
    }
    return {backward_end, counts_of(this_rank())};
}

static Figures run_rank(const Job &job, const Llama &llama, const zc_config *config, int rank) {
    double pass_s = time_passes_alone(llama);
    zc_world *world = join(rank, job.ranks);
    Package package(world, config, llama);
    Milestone first = train(package, job.warm_up_steps), last = train(package, job.steps);
    cudaStreamSynchronize(nullptr);
    zc_engine_info info = {sizeof info};
    zc_memory memory = {sizeof memory};
    check(zc_engine_describe(package.engine, &info));
    check(zc_engine_memory(package.engine, &memory));
    check(zc_world_leave(&world));
    auto in_a_step = [&](double Counts::*count) { return (last.counts.*count - first.counts.*count) / job.steps; };
    /* In a vote, a rank sends one message for each doubling of the ranks. */
    double rounds = std::max(1.0, std::ceil(std::log2(job.ranks)));
    return {{"micro_batches", (double)info.accumulation_steps},
            {"step_s", seconds(last.backward_end->reached - first.backward_end->reached) / job.steps},
            {"alone_s", pass_s * (double)info.accumulation_steps},
            {"launches", in_a_step(&Counts::launches)},
            {"kernels", in_a_step(&Counts::kernels)},
            {"votes", in_a_step(&Counts::vote_messages) / rounds},
            {"messages", in_a_step(&Counts::messages)},
            {"nic_bytes", in_a_step(&Counts::nic_bytes)},
            {"runtime_buffer_bytes", (double)memory.buffers},
            {"device_bytes", last.counts.peak_device_bytes}};
}

void run_job(const Job &job) {
    const Llama llama(job.shape);
    zc_config *config = make_config(job);
    Figures figures;
    for (const Tensor &tensor : llama.tensors)
        figures["parameters"] += (double)(tensor.rows * tensor.columns);
    run_ranks(job.ranks, [&](int rank) {
        for (const auto &[name, value] : run_rank(job, llama, config, rank))
            figures[name] = std::max(figures[name], value);
    });
    zc_config_destroy(&config);
    printf("{\"model\": \"%s\", \"ranks\": %d, \"node_gpus\": %g", job.shape.name, job.ranks, costs.node_gpus);
    for (const auto &[name, value] : figures)
        printf(", \"%s\": %.15g", name.c_str(), value);
    puts("}");
}

} // namespace model
