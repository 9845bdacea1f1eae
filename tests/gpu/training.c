/* The toy on a GPU, against the plain reference. Its caller changes streams as it goes, and never waits for one. */
#include <math.h>

#include "tests/gpu/checks.h"
#include "tests/gpu/toy_kernel.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"
#include "tests/support/whole_twins.h"
#include "transport/nccl/library.h"

enum { MATRIX = 2 };

#define THROUGH_WINDOW "zerocast.copy_engine_gathers: 'always', "
#define IN_SWITCH "zerocast.in_switch_reduction: true, "

static cudaStream_t streams[2];
static float *scratch; /* a gradient for each stream */
static uint64_t choices;
static toy_run run;

static void *pick_stream(void) {
    static size_t current;
    current ^= draw_below(&choices, 4) == 0;
    return streams[current];
}

static const float *compute(void *stream, const toy_pass *pass, const void *weights) {
    float *grad = scratch + (stream == streams[1] ? TOY_LARGEST : 0);
    CUDA_OK(launch_toy_gradient(stream, pass, weights, grad));
    return grad;
}

static void map(void *stream, const toy_pass *pass, const void *in, float *out) {
    CUDA_OK(launch_toy_gradient(stream, pass, in, out));
}

static float *reserve(size_t count) {
    float *memory;
    CUDA_OK(cudaDeviceSynchronize());
    CUDA_OK(cudaMalloc((void **)&memory, count * sizeof *memory));
    CUDA_OK(cudaMemsetAsync(memory, 0, count * sizeof *memory, streams[0]));
    CUDA_OK(cudaDeviceSynchronize());
    return memory;
}

static void fetch(float *out, float *memory, size_t count) {
    float *pinned;
    CUDA_OK(cudaDeviceSynchronize());
    CUDA_OK(cudaHostAlloc((void **)&pinned, count * sizeof *out, cudaHostAllocDefault));
    CUDA_OK(cudaMemcpyAsync(pinned, memory, count * sizeof *out, cudaMemcpyDefault, streams[0]));
    CUDA_OK(cudaDeviceSynchronize());
    memcpy(out, pinned, count * sizeof *out);
    CUDA_OK(cudaFreeHost(pinned));
    CUDA_OK(cudaFree(memory));
}

static zc_nccl_functions nccl;
static zc_nccl_handle own_communicator;

static void await_launch(zc_nccl_result result) {
    while (result == ZC_NCCL_IN_PROGRESS)
        EXPECT(nccl.CommGetAsyncError(own_communicator, &result) == ZC_NCCL_SUCCESS);
    EXPECT(result == ZC_NCCL_SUCCESS);
}

static void queue_collective(void *stream) {
    float *number = scratch + (stream == streams[1] ? TOY_LARGEST : 0);
    await_launch(nccl.AllReduce(number, number, 1, ZC_NCCL_F32, ZC_NCCL_MAX, own_communicator, stream));
}

static const toy_gpu gpu = {pick_stream, compute, map, reserve, fetch, queue_collective};

static void prepare(void) {
    for (size_t i = 0; i < ZC_COUNT_OF(streams); i++)
        CUDA_OK(cudaStreamCreateWithPriority(&streams[i], cudaStreamNonBlocking, 0));
    CUDA_OK(cudaMalloc((void **)&scratch, sizeof(float[2][TOY_LARGEST])));
}

/* A rank without an option of NCCL's would say so, where the checks expect silence. */
static const char *with_nccl_options(const toy_layout *layout, bool through_window, bool in_switch) {
    static char more[1024];
    bool has_peers = layout->ranks > 1;
    through_window &= has_peers && layout->stage == 3 && zc_nccl_load(&nccl) == ZC_OK && nccl.has_windows;
    in_switch &= has_peers && !strstr(layout->more, "reproducible");
    snprintf(more, sizeof more, "%s%s%s", through_window ? THROUGH_WINDOW : "", in_switch ? IN_SWITCH : "",
             layout->more);
    return more;
}

static void train_at_random(test_rank *me, int stage, uint64_t seed, bool has_nccl_options) {
    static const char *const extras[] = {"zerocast.bucket_buffers: 1", "zerocast.bucket_buffers: 2",
                                         "zerocast.reproducible: true", "bf16.enabled: true"};
    size_t extra = draw_below(&seed, ZC_COUNT_OF(extras));
    bool narrow = extra == ZC_COUNT_OF(extras) - 1;
    const toy_optimizer *optimizer = narrow ? toy_sgd : &toy_optimizers[draw_below(&seed, TOY_OPTIMIZERS)];
    run = (toy_run){.steps = 3, .gpu = &gpu};
    run.shuffles = draw_below(&seed, 3) == 0;
    run.has_gaps = draw_below(&seed, 2);
    toy_layout layout = {me->ranks, stage, me->ranks * (1 + (int)draw_below(&seed, 2)), .more = extras[extra]};
    layout.bucket = draw_below(&seed, 4) ? 6000 : 1;
    run.cuts_rows = draw_below(&seed, 4) == 0;
    run.promises = (unsigned)draw_below(&seed, 4);
    run.shard_group_size = draw_below(&seed, 4) ? 0 : 1 + (me->ranks % 2 == 0);
    layout.more = with_nccl_options(&layout, has_nccl_options, has_nccl_options);
    toy_configure(&run, layout, optimizer);
    toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    if (me->rank)
        return;
    reference_errors errors =
        compare_with_reference(&run, &(reference_recipe){layout.micro_batches, 1, 1, optimizer->settings});
    if (!(errors.gradients + errors.change + errors.norm <= (narrow ? 0.03 : TOY_MATCH)))
        fail_rank(__FILE__, __LINE__, "the result differs from the reference", run.config);
}

/* A kernel that reads weights after the last gradient must still see them before they change. */
static void read_late(const test_rank *me, long way) {
    zc_engine *engine = toy_engine(me, "zero_optimization.stage: 1, zerocast.checkpoint.overwrite: true");
    const char *path;
    static const toy_run plain = {.gpu = &gpu};
    static float values[TOY_LARGEST];
    const void *weights;
    toy_pass pass = {.tensor = MATRIX, .count = 1, .scale = 1};
    if (way == 2) {
        OK(zc_tensor_read(engine, MATRIX, ZC_WEIGHTS, values, TOY_LARGEST));
        OK(zc_tensor_write(engine, MATRIX, ZC_WEIGHTS, (float[TOY_LARGEST]){1}, TOY_LARGEST));
        OK(zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), "late-reads"}));
        OK(zc_tensor_write(engine, MATRIX, ZC_WEIGHTS, values, TOY_LARGEST));
    }
    toy_backward(&plain, me, engine, 0, me->rank);
    OK(zc_tensor_read(engine, MATRIX, ZC_GRADIENT, values, TOY_LARGEST));
    OK(zc_acquire(engine, toy_tensors[MATRIX].unit, streams[0]));
    OK(zc_weights(engine, MATRIX, &weights));
    const float *seen = compute(streams[0], &pass, weights);
    OK(zc_release(engine, toy_tensors[MATRIX].unit, streams[0]));
    OK(way == 2 ? zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), "late-reads"}, &path)
       : way    ? zc_tensor_write(engine, MATRIX, ZC_WEIGHTS, values, TOY_LARGEST)
                : zc_step(engine, NULL, streams[0]));
    OK(zc_engine_destroy(&engine));
    float first, *found;
    toy_initialize(&(uint64_t){0}, MATRIX, 0, 1, &first);
    CUDA_OK(cudaHostAlloc((void **)&found, sizeof *found, cudaHostAllocDefault));
    CUDA_OK(cudaMemcpyAsync(found, seen, sizeof *found, cudaMemcpyDefault, streams[0]));
    CUDA_OK(cudaDeviceSynchronize());
    EXPECT(*found == toy_scaled_gradient(&pass, &first, 0));
    CUDA_OK(cudaFreeHost(found));
}

/* A resident weight may be read without an acquire: straight after the step, or once the update has been awaited. */
static void read_early(const test_rank *me, unsigned promises) {
    run = (toy_run){.gpu = &gpu, .promises = promises};
    zc_engine *engine = toy_engine_for(me, &run, "zero_optimization.stage: 2");
    static float values[TOY_LARGEST];
    toy_pass pass = {.tensor = MATRIX, .count = TOY_LARGEST, .scale = 1};
    float *seen = reserve(TOY_LARGEST);
    const void *weights;
    OK(zc_acquire(engine, toy_tensors[MATRIX].unit, streams[0]));
    OK(zc_weights(engine, MATRIX, &weights));
    OK(zc_release(engine, toy_tensors[MATRIX].unit, streams[0]));
    toy_backward(&run, me, engine, 0, me->rank);
    OK(zc_step(engine, NULL, streams[0]));
    if (promises)
        OK(zc_await_update(engine, streams[0]));
    map(streams[0], &pass, weights, seen);
    OK(zc_tensor_read(engine, MATRIX, ZC_WEIGHTS, values, TOY_LARGEST));
    float expected = toy_scaled_gradient(&pass, values, TOY_LARGEST - 1);
    OK(zc_engine_destroy(&engine));
    fetch(values, seen, TOY_LARGEST);
    EXPECT(values[TOY_LARGEST - 1] == expected);
}

void check_training(test_rank *me) {
    const long *seeds = me->context;
    prepare();
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        for (int stage = 0; stage <= 3; stage++)
            train_at_random(me, stage, zc_mix((uint64_t)seed, (uint64_t)stage), seed % 3 == 2);
        read_late(me, seed % 3);
        read_early(me, seed % 2 ? ZC_ACQUIRES_WEIGHTS : 0);
    }
}

static void open_own_communicator(const test_rank *me) {
    zc_nccl_id id;
    zc_nccl_config config = zc_nccl_nonblocking_config();
    OK(zc_nccl_load(&nccl));
    EXPECT(me->rank || nccl.GetUniqueId(&id) == ZC_NCCL_SUCCESS);
    OK(zc_broadcast(me->world, &id, sizeof id, 0));
    await_launch(nccl.CommInitRankConfig(&own_communicator, me->ranks, id, me->rank, &config));
}

static void train_astray(test_rank *me, long number) {
    uint64_t seed = (uint64_t)number;
    static const char *const extras[] = {"", "zerocast.bucket_buffers: 2", "zerocast.reproducible: true",
                                         "zero_optimization.zero_hpz_partition_size: 2", STATE_TO("cpu", "")};
    size_t extra = draw_below(&seed, ZC_COUNT_OF(extras));
    int rounds = 1 + (int)draw_below(&seed, 2);
    toy_layout layout = {me->ranks, draw_below(&seed, 4) || extra == 3 ? 3 : 1 + (int)(seed >> 8 & 1),
                         rounds * me->ranks, 6000, .more = extras[extra == 3 && me->ranks % 2 ? 0 : extra]};
    run = (toy_run){.steps = 5 - rounds,
                    .gpu = &gpu,
                    .path_seed = seed,
                    .strays = 8 << draw_below(&seed, 3),
                    .promises = seed >> 8 & 3};
    layout.more = with_nccl_options(&layout, number % 2, number % 5 == 1);
    toy_configure(&run, layout, toy_sgd);
    toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    if (me->rank)
        return;
    reference_errors errors =
        compare_with_reference(&run, &(reference_recipe){layout.micro_batches, 1, 1, toy_sgd->settings});
    char what[128];
    snprintf(what, sizeof what, "with seed %ld, the result differs from the reference by %g, %g and %g", number,
             errors.gradients, errors.change, errors.norm);
    if (!(errors.gradients + errors.change + errors.norm <= TOY_MATCH))
        fail_rank(__FILE__, __LINE__, what, run.config);
}

/* Each run has a new world, since one that has seen ranks stray does not replay for a while. */
void check_strays(test_rank *me) {
    const long *seeds = me->context;
    prepare();
    open_own_communicator(me);
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        train_astray(me, seed);
        OK(zc_world_leave(&me->world));
        OK(zc_world_join(&(zc_world_options){sizeof(zc_world_options), .op_timeout_s = 60, .device = "cuda"},
                         &me->world));
    }
    CUDA_OK(cudaDeviceSynchronize());
    await_launch(nccl.CommFinalize(own_communicator));
    nccl.CommDestroy(own_communicator);
}

/* The next training resumes from here. */
static void train_half_and_save(test_rank *me) {
    run.saves_to = "toy-checkpoints";
    run.steps -= 2;
    toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    run.steps += 2;
    run.resumes_from = run.saves_to;
    run.saves_to = NULL;
}

static void train_offloaded(test_rank *me, size_t setting, uint64_t seed) {
    static toy_run plain;
    const toy_optimizer *optimizer = &toy_optimizers[draw_below(&seed, TOY_OPTIMIZERS)];
    toy_layout layout = {me->ranks, 3, 2 * me->ranks, draw_below(&seed, 4) ? 6000 : 1};
    layout.stage = setting < TOY_OFFLOADS_BELOW_STAGE_3 ? 1 + (int)draw_below(&seed, 3) : 3;
    bool narrow = draw_below(&seed, 2);
    for (int offloads = 0; offloads < 2; offloads++) {
        char more[768];
        snprintf(
            more, sizeof more,
            "%s zerocast.reproducible: true, zerocast.checkpoint: {overwrite: true, background: %d}, bf16.enabled: %d",
            offloads && setting < TOY_OFFLOADS ? toy_offloads[setting] : "", (int)(seed % 2), narrow);
        layout.more = more;
        plain = run;
        run = (toy_run){.steps = setting < TOY_OFFLOADS ? 3 : 8, .gpu = &gpu, .has_gaps = true, .seed = seed};
        run.shuffles = seed % 3 == 0;
        run.mix = (int)(seed % (TOY_MIXES + 1));
        run.promises = offloads ? seed >> 8 & 3 : 0;
        run.offloads_states = offloads && (setting == TOY_OFFLOADS || seed % 4 == 0);
        layout.more = with_nccl_options(&layout, offloads && seed >> 10 & 1, false);
        toy_configure(&run, layout, optimizer);
        if (offloads && seed % 3 == 1)
            train_half_and_save(me);
        toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    }
    if (memcmp((const char *)&plain.weights, (const char *)&run.weights, sizeof run.weights) != 0 ||
        memcmp((const char *)&plain.first_grads, (const char *)&run.first_grads, sizeof run.weights) != 0)
        fail_rank(__FILE__, __LINE__, "offload changed the result", run.config);
}

/* Both tensors are fp16 in this mix. The edit of the frozen one holds signalling NaNs. */
static void edit_weights(const test_rank *me, const char *config) {
    static const int tensors[] = {TOY_FROZEN, 8};
    static float before[TOY_LARGEST], after[TOY_LARGEST];
    run = (toy_run){.mix = 2};
    zc_engine *engine = toy_engine_for(me, &run, config);
    for (size_t i = 0; i < ZC_COUNT_OF(tensors); i++) {
        size_t count = toy_tensors[tensors[i]].count;
        uint16_t edit[TOY_LARGEST], back[TOY_LARGEST];
        OK(zc_tensor_read(engine, tensors[i], ZC_WEIGHTS, before, count));
        OK(zc_weights_read(engine, tensors[i], edit, count));
        for (size_t k = 1; k < count; k += 2)
            edit[k] = (uint16_t)((tensors[i] == TOY_FROZEN ? 0x7c00 : 0x4000) + k);
        OK(zc_weights_edit(engine, tensors[i], edit, count));
        OK(zc_weights_read(engine, tensors[i], back, count));
        OK(zc_tensor_read(engine, tensors[i], ZC_WEIGHTS, after, count));
        for (size_t k = 0; k < count; k++)
            EXPECT(back[k] == edit[k] && (after[k] == before[k]) == (k % 2 == 0));
    }
    OK(zc_engine_destroy(&engine));
}

void check_offload(test_rank *me) {
    const long *seeds = me->context;
    prepare();
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        for (size_t setting = 0; setting <= TOY_OFFLOADS; setting++)
            train_offloaded(me, setting, zc_mix((uint64_t)seed, setting));
    }
    edit_weights(me, "zero_optimization.stage: 1");
    edit_weights(me, STATE_TO("cpu", "")
                         WEIGHTS_TO("cpu", "") "zero_optimization: {stage: 3, param_persistence_threshold: 0}");
}

void check_snapshots(test_rank *me) {
    static const char *const places[] = {"", STATE_TO("cpu", ""), STATE_TO("cpu", ", ratio: 0.5")};
    const long *seeds = me->context;
    prepare();
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        char more[512];
        snprintf(more, sizeof more, "%s zerocast.recovery: 'replace'", places[seed % 3]);
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        run = (toy_run){.steps = 4, .gpu = &gpu, .promises = seed % 2 ? ZC_ACQUIRES_WEIGHTS : 0};
        toy_configure(&run, (toy_layout){me->ranks, 3 - (int)(seed % 3), me->ranks, .more = more}, toy_optimizers);
        toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    }
    /* The room for a note makes an image longer than all the slots for its pieces. */
    run = (toy_run){.gpu = &gpu, .promises = ZC_TAKES_SNAPSHOTS};
    zc_engine *engine = toy_engine_for(me, &run, "zerocast: {recovery: 'replace', recovery_note_size: 9e7}");
    OK(zc_snapshot(engine, NULL, 0));
    OK(zc_engine_destroy(&engine));
}

/* First without layers, for the bits to expect. An odd number of ranks makes one stage. */
static void train_in_stages(test_rank *me, int stage, const char *schedule, uint64_t seed) {
    static const char *const extras[] = {
        "pipeline.activation_checkpoint_interval: 2, zerocast.recompute.offload: true, ", "", ALL_ON_DISK};
    static toy_weights expected;
    const char *extra = extras[draw_below(&seed, ZC_COUNT_OF(extras) - (stage < 3))];
    int micro_batches = me->ranks * (1 + (int)draw_below(&seed, 3)), narrow = (int)draw_below(&seed, 2);
    for (int layered = 0; layered < 2; layered++) {
        char more[512];
        snprintf(more, sizeof more,
                 "%s zerocast.reproducible: true, bf16.enabled: %d, pipeline: {stages: %d, schedule: '%s'}",
                 layered ? extra : "", narrow, layered && me->ranks % 2 == 0 ? 2 : 1, schedule);
        expected = run.weights;
        run = (toy_run){.steps = 2, .gpu = &gpu, .has_gaps = true, .layered = layered};
        run.mix = (int)(seed % (TOY_MIXES + 1));
        toy_layout layout = {me->ranks, stage, micro_batches, 6000, .more = more};
        layout.more = with_nccl_options(&layout, layered && me->ranks > 2, false);
        toy_configure(&run, layout, toy_adamw);
        toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
    }
    if (memcmp((const char *)&expected, (const char *)&run.weights, sizeof expected) != 0)
        fail_rank(__FILE__, __LINE__, "the pipeline changed the result", run.config);
}

void check_pipelines(test_rank *me) {
    static const char *const schedules[] = {"gpipe", "1f1b", "interleaved", "zero-bubble"};
    const long *seeds = me->context;
    prepare();
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        for (int stage = 0; stage <= 3; stage++)
            train_in_stages(me, stage, schedules[(seed + stage) % 4], zc_mix((uint64_t)seed, (uint64_t)stage));
    }
}

static const char *const traffic_savers[] = {
    "zerocast.reproducible: true", "zerocast.reproducible: true, zero_optimization.mics_shard_size: 2",
    "zero_optimization.mics_shard_size: 2",
    "zero_optimization.zero_hpz_partition_size: 2, zero_optimization.zero_quantized_weights: true, "
    "zero_optimization.zero_quantized_gradients: true",
    "zerocast.compress_gradients: true, zerocast.compress_warmup_steps: 1"};

void print_digest(test_rank *me) {
    bool saves_traffic = me->context;
    zc_world_info place = {.size = sizeof place};
    OK(zc_world_describe(me->world, &place));
    run = (toy_run){.steps = 3, .has_gaps = true, .gpu = strcmp(place.device, "cuda") == 0 ? &gpu : NULL};
    if (run.gpu)
        prepare();
    for (int way = 0; way < (saves_traffic ? (int)ZC_COUNT_OF(traffic_savers) : 4); way++) {
        char more[512];
        snprintf(more, sizeof more, "%s, bf16.enabled: true, zerocast.checkpoint.overwrite: true",
                 traffic_savers[saves_traffic ? way : 0]);
        run.resumes_from = NULL;
        toy_configure(&run,
                      (toy_layout){me->ranks, saves_traffic ? 3 : way, saves_traffic ? 4 : 12, 6000, .more = more},
                      toy_adamw);
        run.steps = 4;
        run.shuffles = saves_traffic;
        run.mix = saves_traffic;
        if (saves_traffic)
            train_half_and_save(me);
        toy_train(&(test_rank){me->rank, me->ranks, me->world, &run});
        uint64_t digest = 0;
        for (size_t i = 0; i < (size_t)TOY_TENSORS * TOY_LARGEST; i++)
            digest = zc_mix(digest, zc_float_bits(run.weights.of[i / TOY_LARGEST][i % TOY_LARGEST]));
        if (me->rank == 0)
            printf("%016llx\n", (unsigned long long)digest);
    }
}

/* The seeds take each way to offload in turn, then each stage without one, and then a pipeline. */
void check_whole_tensors(test_rank *me) {
    const long *seeds = me->context;
    prepare();
    for (long seed = seeds[0]; seed < seeds[0] + seeds[1]; seed++) {
        int turn = (int)(seed % (TOY_OFFLOADS + 5)), stage = turn - TOY_OFFLOADS;
        char more[768];
        choices = zc_mix((uint64_t)seed, (uint64_t)me->rank);
        run = (toy_run){.gpu = &gpu, .seed = (uint64_t)seed, .mix = (int)(seed % (TOY_MIXES + 1))};
        run.layered = stage == 4 && me->ranks % 2 == 0;
        snprintf(more, sizeof more, "%s bf16.enabled: true",
                 stage < 0     ? toy_offloads[turn]
                 : run.layered ? "pipeline.stages: 2, "
                               : "");
        toy_configure(
            &run,
            (toy_layout){me->ranks, stage < 0 || stage > 3 ? 3 : stage, me->ranks, seed % 3 ? 6000 : 1, .more = more},
            toy_adamw);
        compare_whole_tensors(me, &run);
    }
}
