/* floor PARAMETERS fp32|bf16: prints the milliseconds that two bare threads need for a step's unavoidable passes over
 * memory: copying gradients to where the peer can read them, summing them with their norm, and AdamW. It shares no code
 * with the runtime, and is built for this CPU without regard to rounding. */
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { RANKS = 2, STEPS = 7, RUN = 1 << 20 };

static size_t count, item;
static char *buckets[RANKS], *weights;
static double squares[RANKS], milliseconds[STEPS][3];
static pthread_barrier_t meeting;

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e3 * (double)time.tv_sec + 1e-6 * (double)time.tv_nsec;
}

/* Full of small numbers, in either type. */
static void *reserve(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memset(memory, 0x3c, bytes);
}

typedef union {
    float value;
    uint32_t bits;
} word;

static inline float load(const char *array, size_t i, bool narrow) {
    return narrow ? (word){.bits = (uint32_t)((const uint16_t *)array)[i] << 16}.value : ((const float *)array)[i];
}

static inline double reduce(float *restrict sums, size_t first, size_t length, bool narrow) {
    const char *one = buckets[0] + first * item, *other = buckets[1] + first * item;
    float total = 0;
    for (size_t i = 0; i < length; i++) {
        sums[i] = load(one, i, narrow) + load(other, i, narrow);
        total += sums[i] * sums[i];
    }
    return total;
}

static inline void update(float *restrict w, float *restrict m, float *restrict v, const float *restrict sums,
                          uint16_t *restrict narrow, size_t length, float scale) {
    for (size_t i = 0; i < length; i++) {
        float grad = scale * sums[i];
        m[i] = 0.9F * m[i] + 0.1F * grad;
        v[i] = 0.999F * v[i] + 0.001F * grad * grad;
        w[i] = 0.9999F * w[i] - 1e-3F * m[i] / (sqrtf(v[i]) + 1e-8F);
        if (narrow)
            narrow[i] = (uint16_t)(((word){w[i]}.bits + 0x8000) >> 16);
    }
}

static double meet(void) {
    pthread_barrier_wait(&meeting);
    return now_ms();
}

static void *run_rank(void *argument) {
    size_t rank = *(const size_t *)argument, shard = count / RANKS, first = rank * shard, bytes = shard * sizeof(float);
    const char *grads = reserve(RUN * item); /* backward has just written a gradient, so it is in the cache */
    float *sums = reserve(bytes), *m = reserve(bytes), *v = reserve(bytes);
    float *master = item == sizeof(float) ? (float *)weights + first : reserve(bytes);
    for (int step = 0; step < STEPS; step++) {
        double began = meet();
        for (size_t at = 0; at < count; at += RUN)
            memcpy(buckets[rank] + at * item, grads, (count - at < RUN ? count - at : RUN) * item);
        double copied = meet();
        squares[rank] = item == sizeof(float) ? reduce(sums, first, shard, false) : reduce(sums, first, shard, true);
        double reduced = meet();
        float scale = (float)(1 / fmax(1, sqrt(squares[0] + squares[1])));
        if (item == sizeof(float))
            update(master, m, v, sums, NULL, shard, scale);
        else
            update(master, m, v, sums, (uint16_t *)weights + first, shard, scale);
        double passes[] = {copied - began, reduced - copied, meet() - reduced};
        if (rank == 0)
            memcpy(milliseconds[step], passes, sizeof passes);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3 || (count = strtoull(argv[1], NULL, 10)) < RANKS) {
        fprintf(stderr, "usage: floor PARAMETERS fp32|bf16\n");
        return 2;
    }
    item = strcmp(argv[2], "bf16") == 0 ? sizeof(uint16_t) : sizeof(float);
    weights = reserve(count * item);
    for (int rank = 0; rank < RANKS; rank++)
        buckets[rank] = reserve(count * item);
    pthread_t peer;
    if (pthread_barrier_init(&meeting, NULL, RANKS) || pthread_create(&peer, NULL, run_rank, &(size_t){1}))
        return 1;
    run_rank(&(size_t){0});
    pthread_join(peer, NULL);
    for (int step = 0; step < STEPS; step++)
        printf("%.2f %.2f %.2f\n", milliseconds[step][0], milliseconds[step][1], milliseconds[step][2]);
    return 0;
}
