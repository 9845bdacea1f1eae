#include "actors/directory.h"

#include <stdlib.h>
#include <string.h>

/* A rank can be one round ahead of another, but not two. */
enum { OPEN_ROUNDS = 2 };

typedef struct slot {
    bool is_filled;
    char bytes[ZC_MAX_ENTRY];
} slot;

typedef struct directory {
    zc_actor actor;
    int rank, ranks, filled[OPEN_ROUNDS];
    uint64_t round;
    char *table; /* the caller's, while it waits */
    size_t entry_size;
    slot slots[];
} directory;

static slot *slots_of(directory *self, uint64_t round) {
    return self->slots + round % OPEN_ROUNDS * (size_t)self->ranks;
}

static void finish_round(directory *self) {
    slot *slots = slots_of(self, self->round);
    for (int rank = 0; rank < self->ranks; rank++) {
        memcpy(self->table + (size_t)rank * self->entry_size, slots[rank].bytes, self->entry_size);
        slots[rank].is_filled = false;
    }
    self->filled[self->round++ % OPEN_ROUNDS] = 0;
    self->table = NULL;
    zc_send(&self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
}

/* An entry spreads along a binomial tree, so each rank gets it once. */
static bool take_entry(directory *self, const zc_message *entry) {
    uint64_t round = entry->entry.round, origin = entry->entry.rank;
    if (round - self->round >= OPEN_ROUNDS || origin >= (uint64_t)self->ranks || !entry->size ||
        entry->size > ZC_MAX_ENTRY || slots_of(self, round)[origin].is_filled)
        return false;
    slots_of(self, round)[origin].is_filled = true;
    memcpy(slots_of(self, round)[origin].bytes, entry->bytes, entry->size);
    self->filled[round % OPEN_ROUNDS]++;
    int distance = (self->rank + self->ranks - (int)origin) % self->ranks;
    for (int link = zc_link_count(distance + 1); distance + (1 << link) < self->ranks; link++)
        self->actor.post->send_peer(self->actor.post, link, entry);
    if (self->table && self->filled[self->round % OPEN_ROUNDS] == self->ranks)
        finish_round(self);
    return true;
}

static bool handle(zc_actor *actor, const zc_message *message) {
    directory *self = (directory *)actor;
    if (message->type != ZC_MSG_LOOK_UP)
        return message->type == ZC_MSG_ENTRY ? take_entry(self, message) : message->type == ZC_MSG_STOP;
    self->table = message->look_up.table;
    self->entry_size = message->look_up.entry_size;
    zc_message *own = ZC_MESSAGE(ENTRY, ZC_TO_DIRECTORY, self->round, (uint64_t)self->rank);
    own->bytes = self->table + (size_t)self->rank * self->entry_size;
    own->size = self->entry_size;
    return take_entry(self, own);
}

static void destroy(zc_actor *actor) {
    free(actor);
}

zc_status zc_directory_new(int rank, int ranks, zc_actor **actor) {
    directory *self = calloc(1, sizeof *self + OPEN_ROUNDS * (size_t)ranks * sizeof(slot));
    if (!self)
        return ZC_NO_MEMORY();
    self->actor = (zc_actor){handle, destroy};
    self->rank = rank;
    self->ranks = ranks;
    *actor = &self->actor;
    return ZC_OK;
}
