/* Offload changes where state lives and nothing else, and a failing disk is never trained on. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "engine/engine.h"
#include "tests/support/bad_disk.h"
#include "tests/support/offloads.h"
#include "tests/support/reference.h"
#include "tests/support/suite.h"

static toy_run run;
static toy_weights expected;

/* As a container's filter does to io_uring, and some file systems to direct I/O. It holds for this thread. */
static void forbid_fast_io(void) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 3, 0),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 3),
                                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, O_DIRECT, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    EXPECT(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ZC_COUNT_OF(rules), rules}) == 0);
}

static void train_on_the_fallback(test_rank *me) {
    forbid_fast_io();
    toy_train(me);
    bool swaps = strstr(run.config, "device: 'nvme'") || run.offloads_states;
    EXPECT(me->world->noted_threads == swaps && me->world->noted_buffering == swaps);
}

static void train(toy_layout layout, const char *offload, const toy_optimizer *optimizer, rank_main main) {
    char more[768];
    snprintf(more, sizeof more, "%s zerocast.reproducible: true, %s", offload, layout.more);
    layout.more = more;
    toy_configure(&run, layout, optimizer);
    run_job(layout.ranks, main, &run);
}

static void expect_the_same_bits(void) {
    if (memcmp((const char *)&expected, (const char *)&run.weights, sizeof expected) != 0)
        FAIL("other bits with %s", run.config);
}

static const char *const precisions[] = {"", "bf16.enabled: true", "fp16: {enabled: true, initial_scale_power: 23}"};

static void try_every_setting(rank_main main, uint64_t seed) {
    for (size_t i = 0; i < (size_t)2 * TOY_OFFLOADS; i += (size_t)sweep_stride()) {
        const toy_optimizer *optimizer = &toy_optimizers[(i + seed % TOY_OPTIMIZERS) % TOY_OPTIMIZERS];
        const char *offload = toy_offloads[i / 2], *precision = precisions[i % 2 ? 1 + draw_below(&seed, 2) : 0];
        run = (toy_run){.steps = strstr(precision, "fp16") ? 7 : 3, .has_gaps = true};
        train((toy_layout){1, 0, 6, 6000, true, precision}, "", optimizer, toy_train);
        assert_true(run.report.skipped_steps + 1 < (uint64_t)run.steps);
        expected = run.weights;
        toy_layout layout = {1 + (int)draw_below(&seed, 3), 3, 6, .more = precision};
        layout.stage = i / 2 < TOY_OFFLOADS_BELOW_STAGE_3 ? 1 + (int)draw_below(&seed, 3) : 3;
        layout.bucket = draw_below(&seed, 3) ? 6000 : 1;
        layout.shortcuts = draw_below(&seed, 2);
        run.shuffles = draw_below(&seed, 2);
        /* Plain SGD in fp32 has no state to offload. */
        bool has_state = optimizer != toy_sgd || *precision || strstr(offload, "param: {device: 'nvme'");
        train(layout, offload, optimizer, has_state ? main : toy_train);
        expect_the_same_bits();
        assert_int_equal(run.memory.on_disk > 0, has_state && strstr(offload, "device: 'nvme'"));
    }
}

TEST(every_setting_gives_the_bits_of_no_offload) {
    try_every_setting(toy_train, 0);
}

TEST(so_does_the_fallback) {
    try_every_setting(train_on_the_fallback, 5);
}

TEST(so_does_offloading_and_reloading_each_set_of_kinds) {
    for (int stage = 1; stage <= 4; stage++) {
        const char *precision = precisions[stage % 2];
        run = (toy_run){.steps = 16, .has_gaps = true};
        train((toy_layout){1, 0, 4, 6000, true, precision}, "", toy_adamw, toy_train);
        expected = run.weights;
        run.offloads_states = true;
        train((toy_layout){2, stage < 4 ? stage : 3, 4, 6000, stage == 2, precision},
              stage < 4 ? "" : STATE_TO("nvme", ""), toy_adamw, stage == 1 ? train_on_the_fallback : toy_train);
        expect_the_same_bits();
    }
}

TEST(gradients_that_only_their_rank_holds_survive_it_too) {
    run = (toy_run){.steps = 11, .offloads_states = true};
    toy_configure(&run, (toy_layout){2, 1, 6, 6000, true}, toy_sgd);
    run_job(2, toy_train, &run);
    assert_true(compare_with_reference(&run, &(reference_recipe){6, 1, 1, toy_sgd->settings}).change <= TOY_MATCH);
}

static void use_what_is_away(test_rank *me) {
    zc_engine *engine = toy_engine(me, "zero_optimization.stage: 3, bf16.enabled: true");
    float values[TOY_LARGEST];
    OK(zc_offload_states(engine, &(zc_offload_options){sizeof(zc_offload_options), ZC_MASTER_WEIGHTS | ZC_GRADIENTS}));
    OK(zc_tensor_read(engine, 0, ZC_WEIGHTS, values, toy_tensors[0].count));
    EXPECT(values[0] != 0 && values[0] == zc_bf16_widen(zc_bf16_narrow(values[0])));
    FAILS(zc_tensor_write(engine, 0, ZC_WEIGHTS, values, toy_tensors[0].count), ZC_ERR_USAGE,
          "needs the master weights");
    FAILS(zc_grad_put(engine, 0, values, ZC_F32, NULL), ZC_ERR_USAGE, "needs the gradients");
    FAILS(zc_step(engine, NULL, NULL), ZC_ERR_USAGE, "call reload_states");
    FAILS(zc_offload_states(engine, &(zc_offload_options){sizeof(zc_offload_options), 64}), ZC_ERR_INPUT, "0x40");
    OK(zc_offload_states(engine, NULL));
    FAILS(zc_acquire(engine, 0, NULL), ZC_ERR_USAGE, "needs the model's weights");
    OK(zc_engine_destroy(&engine));

    engine = toy_engine(me, "zero_optimization: {stage: 2, offload_optimizer.nvme_path: '/no/such'}");
    FAILS(zc_offload_states(engine, NULL), ZC_ERR_INPUT, "/no/such: No such file");
    toy_backward(&(toy_run){0}, me, engine, 0, 0);
    OK(zc_step(engine, NULL, NULL));
}

TEST(a_call_that_needs_offloaded_state_says_so) {
    run_job(2, use_what_is_away, NULL);
}

static void train_on_a_bad_disk(test_rank *me) {
    if (me->rank == me->ranks - 1)
        me->world->open_disk = open_bad_disk;
    toy_train(me);
}

TEST(short_transfers_go_on) {
    run = (toy_run){.steps = 3};
    train((toy_layout){1, 0, 2, 6000, true, ""}, "", toy_adamw, toy_train);
    expected = run.weights;
    saboteur.kind = IS_SHORT;
    train((toy_layout){1, 3, 2, 6000, true, ""}, ALL_ON_DISK, toy_adamw, train_on_a_bad_disk);
    assert_true(saboteur.struck);
    expect_the_same_bits();
}

static zc_status live_a_short_life(const test_rank *me, const zc_config *config, const zc_model *model) {
    static const float gradient[TOY_LARGEST] = {1};
    zc_engine *engine;
    ZC_TRY(zc_engine_new(me->world, config, model, &engine));
    for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
        for (int tensor = 3; tensor >= 0; tensor--) {
            ZC_TRY(zc_acquire(engine, toy_tensors[tensor].unit, NULL));
            ZC_TRY(zc_grad_put(engine, tensor, gradient, ZC_F32, NULL));
            ZC_TRY(zc_release(engine, toy_tensors[tensor].unit, NULL));
        }
        ZC_TRY(zc_step(engine, NULL, NULL));
    }
    ZC_TRY(zc_offload_states(engine, NULL));
    ZC_TRY(zc_reload_states(engine, false));
    ZC_TRY(zc_engine_destroy(&engine));
    return zc_barrier(me->world);
}

static _Atomic int told;

static void meet_the_mishap(test_rank *me) {
    if (me->rank == 1)
        me->world->open_disk = open_bad_disk;
    zc_config *config;
    OK(zc_config_parse(
        "zero_optimization: {stage: 3, param_persistence_threshold: 2}, gradient_accumulation_steps: 2, " ALL_ON_DISK
        "optimizer.type: 'Lion', bf16.enabled: true",
        &config));
    zc_model *model = toy_model(&run);
    zc_status status = live_a_short_life(me, config, model);
    zc_model_destroy(&model);
    zc_config_destroy(&config);
    EXPECT(status == ZC_OK || (strstr(zc_last_error(), "swap file ./#") && strstr(zc_last_error(), "rank 1")));
    told += status != ZC_OK;
    if (status != ZC_OK)
        zc_world_leave(&me->world);
}

static int entries_in(const char *folder) {
    struct dirent **names;
    int count = scandir(folder, &names, NULL, NULL);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
    return count;
}

TEST(each_transfer_may_fail_or_be_corrupt) {
    char folder[] = "sweep-XXXXXX";
    assert_true(mkdtemp(folder) && chdir(folder) == 0);
    int descriptors = entries_in("/proc/self/fd");
    for (mishap kind = FAILS_OUTRIGHT; kind <= IS_CORRUPT; kind++) {
        int nth = 0, noticed = 0, stride = kind == ENDS_EARLY ? 5 : sweep_stride();
        for (saboteur.struck = true; saboteur.struck; nth += stride) {
            saboteur.kind = kind;
            saboteur.countdown = nth;
            saboteur.struck = false;
            told = 0;
            run_job(2, meet_the_mishap, NULL);
            /* What was read ahead in vain is never looked at. */
            assert_true(told == 2 * saboteur.struck || (kind == IS_CORRUPT && told == 0));
            noticed += told / 2;
            assert_int_equal(entries_in("/proc/self/fd"), descriptors);
        }
        assert_true(nth > 20 && noticed > (kind == ENDS_EARLY ? nth / 5 - 2 : nth / stride / 3));
    }
    assert_true(chdir("..") == 0 && rmdir(folder) == 0);
}

typedef struct ring_user {
    int turn, event_fd, file, refusal;
    int64_t bytes_read;
} ring_user;

static atomic_int ring_turn; /* relaxed, so that TSan takes no order from it */

static void *read_through_a_new_ring(void *context) {
    ring_user *user = context;
    while (atomic_load_explicit(&ring_turn, memory_order_relaxed) != user->turn)
        sched_yield();
    zc_fault fault = {0};
    zc_disk *disk;
    user->refusal = zc_disk_open_ring(&(zc_disk_options){.depth = 2, .fault = &fault}, user->event_fd, &disk);
    if (!user->refusal) {
        char byte;
        zc_io io = {.fd = user->file, .memory = &byte, .bytes = 1};
        disk->start(disk, &io);
        disk->submit(disk);
        disk->destroy(disk);
        user->bytes_read = io.result;
    }
    atomic_fetch_add_explicit(&ring_turn, 1, memory_order_relaxed);
    return NULL;
}

TEST(a_ring_at_the_addresses_of_an_earlier_one_is_no_race) {
    ring_user users[4];
    pthread_t threads[ZC_COUNT_OF(users)];
    int file = open("/dev/zero", O_RDONLY), count = ZC_COUNT_OF(users);
    for (int i = 0; i < count; i++) {
        users[i] = (ring_user){i + 1, eventfd(0, 0), file};
        assert_int_equal(pthread_create(&threads[i], NULL, read_through_a_new_ring, &users[i]), 0);
    }
    atomic_store_explicit(&ring_turn, 1, memory_order_relaxed);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    close(file);
    if (users[0].refusal) {
        print_message("io_uring is refused here\n");
        skip();
    }
    for (int i = 0; i < count; i++)
        assert_int_equal(users[i].bytes_read, 1);
}

SUITE(T(every_setting_gives_the_bits_of_no_offload), T(so_does_the_fallback),
      T(so_does_offloading_and_reloading_each_set_of_kinds), T(gradients_that_only_their_rank_holds_survive_it_too),
      T(a_call_that_needs_offloaded_state_says_so), T(short_transfers_go_on), T(each_transfer_may_fail_or_be_corrupt),
      T(a_ring_at_the_addresses_of_an_earlier_one_is_no_race))
