#include "transport/shm/board.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/machine.h"

/* About what it costs to sleep and be woken. */
#define SPIN_S 50e-6

void zc_board_ring(const zc_shm *shm, int rank) {
    zc_doorbell *doorbell = &shm->doorbells[rank];
    doorbell->rings++;
    if (doorbell->sleeping)
        syscall(SYS_futex, &doorbell->rings, FUTEX_WAKE, 1, NULL, NULL, 0);
}

uint32_t zc_board_rings(const zc_shm *shm) {
    return shm->doorbells[shm->interface.rank].rings;
}

bool zc_board_sleep(const zc_shm *shm, uint32_t rings, long most_ns) {
    zc_doorbell *doorbell = &shm->doorbells[shm->interface.rank];
    doorbell->sleeping = 1;
    syscall(SYS_futex, &doorbell->rings, FUTEX_WAIT, rings, &(struct timespec){0, most_ns}, NULL, 0);
    doorbell->sleeping = 0;
    return !zc_fault_raised(shm->fault);
}

/* A rank spins only after a wait that was short, which shows that its peer is running and in step with it. */
static bool await_peer(zc_shm *shm, const zc_line *line, uint64_t collective) {
    if (line->collectives >= collective)
        return true;
    double began = zc_now();
    while (shm->may_spin && line->collectives < collective && zc_now() - began < SPIN_S)
        continue;
    for (uint32_t rings = zc_board_rings(shm); line->collectives < collective; rings = zc_board_rings(shm))
        if (!zc_board_sleep(shm, rings, ZC_FAULT_POLL_NS))
            return false;
    shm->may_spin = shm->has_a_core && !shm->overlaps && zc_now() - began < 4 * SPIN_S;
    return true;
}

bool zc_board_meet(zc_shm *shm, zc_ranks group, const zc_notice *mine, zc_notice *all) {
    int me = shm->interface.rank;
    if (zc_fault_raised(shm->fault))
        return false;
    for (int i = 0; i < group.count; i++) {
        zc_line *line = zc_board_line(shm, me, group.members[i]);
        if (mine)
            line->notices[(line->collectives + 1) % 2] = *mine;
        line->collectives++;
        zc_board_ring(shm, group.members[i]);
    }
    for (int i = 0; i < group.count; i++) {
        uint64_t collective = zc_board_line(shm, me, group.members[i])->collectives;
        const zc_line *line = zc_board_line(shm, group.members[i], me);
        if (!await_peer(shm, line, collective))
            return false;
        if (all)
            all[i] = line->notices[collective % 2];
    }
    return true;
}

void zc_board_locate(const zc_shm *shm, const void *data, size_t bytes, zc_notice *notice) {
    notice->region = data ? ZC_STAGED : ZC_NO_DATA;
    for (int i = 0; data && i < shm->region_count; i++) {
        size_t offset = (uintptr_t)data - (uintptr_t)shm->regions[i].base;
        if (offset < shm->regions[i].bytes && bytes <= shm->regions[i].bytes - offset) {
            notice->region = i;
            notice->offset = offset;
            return;
        }
    }
}

const char *zc_board_resolve(const zc_shm *shm, const zc_notice *notice) {
    return notice->region < 0 ? NULL : shm->regions[notice->region].base + notice->offset;
}
