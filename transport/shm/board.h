/* The board: the part of shared memory through which ranks tell each other where their data lies.
 *
 * Every ordered pair of ranks has its own counters, so any group can meet without being set up. Readers fetch
 * from the writer's memory. Data outside the reserved regions passes through a staging area, a piece at a
 * time. A rank that must wait sleeps on its doorbell, a futex. */
#pragma once

#include "base/fault.h"
#include "transport/comm.h"
#include "transport/p2p.h"
#include "transport/shm/region.h"

enum { ZC_SHM_MAX_RANKS = 256 };

enum { ZC_STAGING_BYTES = 1 << 20, ZC_PAIR_STAGING_BYTES = 128 << 10, ZC_SHM_MAX_REGIONS = 2048 };
enum { ZC_STAGED = -1, ZC_NO_DATA = -2 };
/* How soon a sleeper notices that the job has failed. */
enum { ZC_FAULT_POLL_NS = 50 * 1000 * 1000 };

typedef struct zc_notice {
    uint64_t count, offset;
    int32_t region; /* or ZC_STAGED, or ZC_NO_DATA */
    int32_t kind, dtype, detail;
} zc_notice;

/* What one rank tells one other. */
typedef struct zc_line {
    _Alignas(64) _Atomic uint64_t collectives;
    zc_notice notices[2]; /* a rank gets at most one collective ahead of a peer */
    _Atomic uint64_t pieces_offered, pieces_taken;
    zc_notice offer;
} zc_line;

typedef struct zc_doorbell {
    _Alignas(64) _Atomic uint32_t rings;
    _Atomic uint32_t sleeping;
} zc_doorbell;

typedef struct zc_shm_region {
    char *base;
    size_t bytes;
    void *mine;
} zc_shm_region;

typedef struct zc_shm {
    zc_comm interface;
    zc_device *cpu;
    zc_fault *fault;
    char *board;
    zc_doorbell *doorbells;
    zc_line *lines;
    char *staging;
    zc_shm_region regions[ZC_SHM_MAX_REGIONS];
    int region_count;
    int everyone[ZC_SHM_MAX_RANKS];
    bool has_a_core, may_spin, overlaps;
    char *scratch; /* ZC_STAGING_BYTES */
} zc_shm;

static inline zc_line *zc_board_line(const zc_shm *shm, int from, int to) {
    return &shm->lines[from * shm->interface.size + to];
}

static inline size_t zc_board_staging_stride(int ranks) {
    return ZC_STAGING_BYTES + (size_t)ranks * ZC_PAIR_STAGING_BYTES;
}

static inline char *zc_board_staging(const zc_shm *shm, int rank) {
    return shm->staging + (size_t)rank * zc_board_staging_stride(shm->interface.size);
}

static inline char *zc_board_pair_staging(const zc_shm *shm, int from, int to) {
    return zc_board_staging(shm, from) + ZC_STAGING_BYTES + (size_t)to * ZC_PAIR_STAGING_BYTES;
}

void zc_board_ring(const zc_shm *shm, int rank);
/* Read the doorbell, look for work, and sleep only if none was found. False once the job has failed. */
uint32_t zc_board_rings(const zc_shm *shm);
bool zc_board_sleep(const zc_shm *shm, uint32_t rings, long most_ns);

/* A barrier that hands each member's notice to all, if `all` is given. False once the job has failed. */
bool zc_board_meet(zc_shm *shm, zc_ranks group, const zc_notice *mine, zc_notice *all);

/* Fills in where peers find `data`. */
void zc_board_locate(const zc_shm *shm, const void *data, size_t bytes, zc_notice *notice);
const char *zc_board_resolve(const zc_shm *shm, const zc_notice *notice);

/* These run on the stream's thread. */
void zc_shm_run_collective(zc_shm *shm, const zc_collective *collective);
/* What has been posted to `network`, unless that is NULL, keeps moving meanwhile. */
void zc_shm_run_transfers(zc_shm *shm, const zc_transfer *transfers, size_t count, zc_p2p *network);
