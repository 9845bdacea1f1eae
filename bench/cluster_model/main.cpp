/* cluster-model: the real runtime of all ranks of a job, in simulated time. See docs/cluster-model.md. */
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <getopt.h>

#include "bench/cluster_model/cases.hpp"
#include "bench/cluster_model/clock.hpp"
#include "bench/cluster_model/costs.hpp"
#include "bench/cluster_model/job.hpp"
#include "bench/cluster_model/trace.hpp"

using namespace model;

constexpr int MOST_RANKS = 2048, MOST_LAYERS = 1024, MOST_STEPS = 100;
constexpr const char *USAGE = R"(usage: cluster-model [OPTION]...

Prints the simulated figures of a steady step as JSON, each for the rank that has the largest.

  --model NAME       1B, 8B, tiny or tiny-tied (8B)
  --layers N         in place of the model's own; each takes as long as before
  --ranks N          (8)
  --set KEY=VALUE    in the config, which has stage 3, bf16, AdamW and clipping
  --cost NAME=VALUE  replaces a constant of the model
  --warm-up N        steps before those measured (3)
  --steps N          that are measured (1)
  --trace FILE       writes rank 0's streams and calls, for Perfetto
  --case NAME        in place of a job, runs one of the small cases that check the model
)";

static int count_in(const char *flag, const char *text, int most) {
    char *end;
    long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > most)
        fail("--%s is \"%s\"; it must be a whole number from 1 to %d", flag, text, most);
    return (int)count;
}

static std::pair<std::string, std::string> assignment_in(const char *text) {
    const char *sign = strchr(text, '=');
    if (!sign)
        fail("\"%s\" must have the form NAME=VALUE", text);
    return {std::string(text, sign), sign + 1};
}

static void set_cost(const char *text) {
    auto [name, number] = assignment_in(text);
    char *end;
    double value = strtod(number.c_str(), &end);
    if (*end || !(value > 0 && std::isfinite(value)))
        fail("the cost %s is \"%s\"; it must be a number above 0", name.c_str(), number.c_str());
#define SET_IF_NAMED(its, usual) \
    if (name == #its)            \
        return (void)(costs.its = value);
    MODEL_COSTS(SET_IF_NAMED)
    fail("there is no cost \"%s\"; docs/cluster-model.md lists them", name.c_str());
}

/* The layers and the head share a model's time by their sizes. */
static Shape with_layers(Shape shape, int64_t layers) {
    double layer_s = 0;
    Llama whole(shape);
    for (const Use &use : whole.uses)
        layer_s += whole.tensors[(size_t)use.tensor].unit == 1 ? 3 * use.seconds : 0;
    shape.pass_s += layer_s * (double)(layers - shape.layers);
    shape.layers = layers;
    return shape;
}

int main(int argc, char **argv) {
    const option options[] = {{"model", 1, 0, 'm'},
                              {"layers", 1, 0, 'l'},
                              {"ranks", 1, 0, 'r'},
                              {"set", 1, 0, 's'},
                              {"cost", 1, 0, 'c'},
                              {"steps", 1, 0, 'n'},
                              {"warm-up", 1, 0, 'w'},
                              {"trace", 1, 0, 't'},
                              {"case", 1, 0, 'k'},
                              {"help", 0, 0, 'h'},
                              {}};
    const char *name = "8B", *small_case = nullptr;
    int layers = 0;
    Job job;
    for (int letter; (letter = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
        switch (letter) {
        case 'm':
            name = optarg;
            break;
        case 'l':
            layers = count_in("layers", optarg, MOST_LAYERS);
            break;
        case 'r':
            job.ranks = count_in("ranks", optarg, MOST_RANKS);
            break;
        case 's':
            job.settings.push_back(assignment_in(optarg));
            break;
        case 'c':
            set_cost(optarg);
            break;
        case 'n':
            job.steps = count_in("steps", optarg, MOST_STEPS);
            break;
        case 'w':
            job.warm_up_steps = count_in("warm-up", optarg, MOST_STEPS);
            break;
        case 't':
            open_trace(optarg);
            break;
        case 'k':
            small_case = optarg;
            break;
        default:
            fputs(USAGE, letter == 'h' ? stdout : stderr);
            return letter == 'h' ? 0 : 1;
        }
    }
    const Shape *shape = find_shape(name);
    if (optind < argc)
        fail("\"%s\" is no option; see --help", argv[optind]);
    if (!shape)
        fail("there is no model \"%s\"; the models are 1B, 8B, tiny and tiny-tied", name);
    if (costs.node_gpus != std::floor(costs.node_gpus) ||
        (job.ranks > costs.node_gpus && job.ranks % (int)costs.node_gpus))
        fail("%d ranks do not fill whole nodes of %g GPUs", job.ranks, costs.node_gpus);
    job.shape = layers ? with_layers(*shape, layers) : *shape;
    if (small_case)
        run_case(small_case, job.ranks);
    else
        run_job(job);
    close_trace();
}
