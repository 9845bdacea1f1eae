/* The CPU device: kernels, threads, streams and events. */
#include "cpu/device.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/machine.h"
#include "storage/files.h"
#include "tests/support/kernel_twins.h"
#include "tests/support/suite.h"

TEST(vector_kernels_give_the_bits_of_the_plain_ones) {
    const zc_kernels *tables[ZC_MAX_KERNEL_TABLES];
    size_t count = zc_kernels_usable(tables);
    if (count == 1) {
        print_message("this CPU has no vector kernels\n");
        skip();
    }
    for (size_t i = 1; i < count; i++)
        if (kernel_that_differs(tables[i]))
            FAIL("%s differs in %s", tables[i]->name, kernel_that_differs(tables[i]));
}

TEST(sixteen_bit_types_round_to_the_nearest_even) {
    assert_int_equal(zc_bf16_narrow(1 + 0x1p-8F), 0x3f80);
    assert_int_equal(zc_bf16_narrow(1 + 0x3p-8F), 0x3f82);
    assert_int_equal(zc_f16_narrow(65519), 0x7bff);
    assert_int_equal(zc_f16_narrow(65520), 0x7c00);
    assert_int_equal(zc_f16_narrow(0x1p-25F), 0);
    assert_int_equal(zc_f16_narrow(-0x3p-25F), 0x8002);
    assert_true(isnan(zc_bf16_widen(zc_bf16_narrow(zc_bits_float(0x7f800001)))));
}

TEST(an_exact_sum_loses_nothing) {
    zc_exact_sum sum = {{0}};
    zc_exact_add(&sum, 0x1p30F);
    for (int i = 0; i < 1024; i++)
        zc_exact_add(&sum, 0x1p-10F);
    assert_true(zc_exact_value(&sum) == 0x1p30 + 1);
    zc_exact_add(&sum, NAN);
    assert_true(isinf(zc_exact_value(&sum)));
}

enum { COUNT = 4099 * ZC_BLOCK };

/* A sum on one stream, and an update that waits for it on another. */
static uint64_t digest_with(int threads) {
    static float grads[COUNT], sums[COUNT], master[COUNT], m[COUNT], v[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        grads[i] = master[i] = (float)(zc_mix(0, i) >> 40) * 0x1p-24F;
        sums[i] = m[i] = v[i] = 0;
    }
    zc_fault fault;
    zc_device *cpu;
    zc_stream *streams[2];

    zc_exact_sum squares = {{0}};
    assert_ok(zc_fault_open(&fault));
    assert_ok(zc_cpu_device_new(zc_kernels_best(), threads, &fault, &cpu));
    assert_ok(cpu->stream_new(cpu, &streams[0]));
    assert_ok(cpu->stream_new(cpu, &streams[1]));

    cpu->sum(cpu, streams[0],
             &(zc_sum_job){sums, ZC_F32, ZC_F32, (const void *[]){grads, grads}, 2, COUNT, false, &squares});
    zc_event summed = zc_record(streams[0]);
    zc_wait(streams[1], summed);
    zc_rule rule = {.grad_scale = 1, .keep = 1, .step = 0.1F, .gain1 = 0.1F, .gain2 = 0.01F, .root_scale = 1, .eps = 1};
    size_t cut = (size_t)3 * ZC_BLOCK;
    zc_update_span spans[] = {{master, sums, {m, v}, NULL, cut, rule},
                              {master + cut, sums + cut, {m + cut, v + cut}, NULL, COUNT - cut, rule}};
    cpu->update(cpu, streams[1], &(zc_update_job){ZC_RULE_ADAM, .spans = spans, .span_count = 2});
    zc_stream_drain(streams[1]);
    assert_true(zc_queue_has_passed(streams[0]->queue, summed.number));
    uint64_t digest = zc_double_bits(zc_exact_value(&squares));
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(m[i] == 0.1F * (2 * grads[i]));
        digest = zc_mix(digest, zc_float_bits(master[i]));
    }

    cpu->stream_destroy(streams[1]);
    cpu->stream_destroy(streams[0]);
    cpu->destroy(cpu);
    zc_fault_close(&fault);
    return digest;
}

TEST(events_order_streams_and_threads_change_no_bit) {
    uint64_t alone = digest_with(1);
    assert_int_equal(digest_with(2), alone);
    assert_int_equal(digest_with(5), alone);
}

static void *write_and_release(void *done) {
    char *memory = NULL;
    if (zc_pages_reserve(100, (void **)&memory) == ZC_OK)
        memory[8] = 1;
    zc_pages_release(memory, 100);
    atomic_store_explicit((char *_Atomic *)done, memory, memory_order_relaxed);
    return NULL;
}

/* liburing maps its rings like this, unseen by TSan. */
TEST(released_pages_leave_no_race_for_their_next_user) {
    char *_Atomic released = NULL;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, write_and_release, (void *)&released), 0);
    char *memory;
    while (!(memory = atomic_load_explicit(&released, memory_order_relaxed)))
        sched_yield();
    long mapped = syscall(SYS_mmap, memory, 100L, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0L);
    if (mapped == (long)memory)
        assert_int_equal(memory[8], 0);
    pthread_join(thread, NULL);
    if (mapped != -1)
        syscall(SYS_munmap, mapped, 100L);
    if (mapped != (long)memory) {
        print_message("a sanitizer has taken the address\n");
        skip();
    }
}

static void put(const char *folder, const char *name, const char *text) {
    assert_ok(zc_folder_make(folder));
    assert_ok(zc_file_replace(folder, name, text, strlen(text), &(bool){false}));
}

/* In the folder that the test runs in. */
TEST(the_limits_of_a_cgroup_and_of_those_above_it_hold) {
    put("two", "cgroup", "0::/job/task\n");
    put("two", "mountinfo",
        "1 1 0:1 / two/disk rw - ext4 /dev/a rw\n2 1 0:2 / two/all rw shared:9 - cgroup2 none rw\n");
    put("two/all/job/task", "cpu.max", "max 100000\n");
    put("two/all/job/task", "memory.max", "max\n");
    zc_cgroup_limits limits = zc_cgroup_read("two");
    assert_true(isinf(limits.cores) && limits.memory == UINT64_MAX);
    put("two/all/job", "cpu.max", "250000 100000\n");
    put("two/all/job", "memory.max", "1000\n");
    put("two/all/job", "memory.stat", "anon 100\nfile 700\nshmem 20\n");
    limits = zc_cgroup_read("two");
    assert_true(limits.cores == 2.5 && limits.memory == 880);

    /* A container sees its own group at the top of the mount. */
    put("one", "cgroup", "5:cpuset:/\n4:memory:/job/task\n3:cpu,cpuacct:/pod/box\n0::/\n");
    put("one", "mountinfo",
        "1 1 0:1 / one/cpuset rw - cgroup none rw,cpuset\n2 1 0:2 /pod/box one/cpu rw - cgroup none rw,cpu,cpuacct\n"
        "3 1 0:3 / one/memory rw - cgroup none rw,memory\n");
    put("one/cpu", "cpu.cfs_period_us", "50000\n");
    put("one/cpu", "cpu.cfs_quota_us", "-1\n");
    put("one/memory/job/task", "memory.limit_in_bytes", "9223372036854771712\n");
    put("one/memory/job", "memory.limit_in_bytes", "500\n");
    put("one/memory/job", "memory.stat", "total_cache 300\ntotal_rss 40\ntotal_shmem 10\n");
    assert_true(isinf(zc_cgroup_read("one").cores));
    put("one/cpu", "cpu.cfs_quota_us", "150000\n");
    limits = zc_cgroup_read("one");
    assert_true(limits.cores == 3 && limits.memory == 450);
}

SUITE(T(the_limits_of_a_cgroup_and_of_those_above_it_hold), T(released_pages_leave_no_race_for_their_next_user),
      T(vector_kernels_give_the_bits_of_the_plain_ones), T(sixteen_bit_types_round_to_the_nearest_even),
      T(an_exact_sum_loses_nothing), T(events_order_streams_and_threads_change_no_bit))
