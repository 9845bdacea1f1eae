#include "engine/recovery/generation.h"

#include <stdlib.h>

#include "base/machine.h"
#include "engine/world/agreement.h"
#include "transport/shm/region.h"

/* Bytes. Sections start on such a page, so that each can be given back or pinned alone. */
enum { PAGE = 64 << 10 };

size_t zc_snapshot_counts_bytes(const zc_model *model) {
    return sizeof(zc_snapshot_counts) + (size_t)model->group_count * sizeof(zc_rule_inputs) +
           (size_t)model->tensor_count * sizeof(uint64_t);
}

static size_t span_of(const zc_image *image) {
    return 2 * zc_round_up(image->bytes[0], PAGE) + zc_round_up(image->bytes[ZC_FROZEN_SECTION], PAGE);
}

static void hold(zc_generation *self, const zc_plan *plan, int origin) {
    const zc_image *last = self->held_count ? &self->held[self->held_count - 1] : NULL;
    zc_image *image = &self->held[self->held_count++];
    int stage = origin / plan->stage_ranks;
    bool is_alike = last && last->origin / plan->stage_ranks == stage;
    image->origin = origin;
    image->bytes[0] = image->bytes[1] = is_alike ? last->bytes[0] : zc_image_bytes(plan, stage, false);
    image->bytes[ZC_FROZEN_SECTION] = is_alike ? last->bytes[ZC_FROZEN_SECTION] : zc_image_bytes(plan, stage, true);
    self->bytes += span_of(image);
}

static zc_status list_images(zc_generation *self, const zc_core *core) {
    int rank = core->context.rank, *guardians = calloc((size_t)self->ranks, sizeof *guardians);
    if (!guardians)
        return ZC_NO_MEMORY();
    zc_view_guardians(core->world->member.view, guardians);
    self->is_shared = !zc_plan_mirrors(core->plan);
    self->images.guardian = self->is_shared ? -1 : guardians[rank];
    if (!self->is_shared)
        hold(self, core->plan, rank);
    for (int other = 0; other < self->ranks; other++) {
        if (self->is_shared || guardians[other] == rank)
            hold(self, core->plan, other);
        self->images.ward_number += !self->is_shared && other < rank && guardians[other] == guardians[rank];
    }
    free(guardians);
    return ZC_OK;
}

static size_t stamp_bytes(const zc_generation *self) {
    return zc_round_up((size_t)self->held_count * ZC_SECTIONS * sizeof *self->stamps, PAGE);
}

static void place_images(zc_generation *self, int rank, char *next, _Atomic uint64_t *stamps) {
    for (zc_image *image = self->held; image < self->held + self->held_count; image++, stamps += ZC_SECTIONS) {
        image->stamps = stamps;
        for (int section = 0; section < ZC_SECTIONS; section++) {
            image->sections[section] = next;
            next += zc_round_up(image->bytes[section], PAGE);
        }
    }
    self->images.own = self->held[self->is_shared ? rank : 0];
    self->images.wards = self->held + 1;
    self->images.ward_count = self->is_shared ? 0 : self->held_count - 1;
}

static zc_status lack_memory(const zc_generation *self, const char *cause) {
    return ZC_FAIL(ZC_ERR_MEMORY, "there is no %s of host memory for zerocast.recovery: %s",
                   zc_bytes_label(self->bytes).text, cause);
}

static zc_status map_shared(zc_generation *self, int rank, const zc_region_ticket *ticket) {
    int error = zc_region_map(ticket, self->bytes, (void **)&self->memory);
    if (!error) {
        place_images(self, rank, self->memory + stamp_bytes(self), (_Atomic uint64_t *)self->memory);
        error = zc_region_populate(self->images.own.sections[0], span_of(&self->images.own));
    }
    return error ? lack_memory(self, strerror(error)) : ZC_OK;
}

static zc_status reserve_shared(zc_generation *self, zc_world *world) {
    zc_region_ticket own = {.fd = -1};
    self->bytes += stamp_bytes(self);
    int error = world->place.rank ? 0 : zc_region_make(self->bytes, &own);
    zc_region_ticket ticket = own;
    zc_status status = zc_agree_on_status(world, error ? lack_memory(self, strerror(error)) : ZC_OK);
    status = status == ZC_OK ? zc_agree_with_first(world, &ticket, sizeof ticket) : status;
    status = status == ZC_OK ? zc_agree_on_status(world, map_shared(self, world->place.rank, &ticket)) : status;
    zc_region_close_ticket(&own);
    return status;
}

static zc_status reserve_private(zc_generation *self, int rank) {
    if (!(self->stamps = calloc(zc_max(1, (size_t)self->held_count) * ZC_SECTIONS, sizeof *self->stamps)))
        return ZC_NO_MEMORY();
    if (zc_pages_reserve(self->bytes, (void **)&self->memory) != ZC_OK)
        return lack_memory(self, zc_last_error());
    place_images(self, rank, self->memory, self->stamps);
    return ZC_OK;
}

static zc_status pin(zc_generation *self, zc_device *device) {
    char *start = self->images.own.sections[0];
    size_t bytes = self->is_shared ? span_of(&self->images.own) : self->bytes;
    if (!device->caller_stream || !bytes)
        return ZC_OK;
    if (device->pin(device, start, bytes) != ZC_OK)
        return lack_memory(self, "the system refuses to pin it");
    self->pinned = start;
    return ZC_OK;
}

static zc_status prepare(zc_generation *self, const zc_core *core) {
    if (!self)
        return ZC_NO_MEMORY();
    size_t bytes = zc_snapshot_counts_bytes(core->model);
    *self = (zc_generation){core->world->member.view->epoch,
                            core->world->place.world_size,
                            calloc((size_t)core->model->tensor_count, sizeof(zc_image_entry)),
                            {calloc(1, bytes), calloc(1, bytes)},
                            .held = calloc((size_t)core->world->place.world_size, sizeof(zc_image))};
    if (!self->entries || !self->counts[0] || !self->counts[1] || !self->held)
        return ZC_NO_MEMORY();
    zc_plan_describe_images(core->plan, self->entries);
    return list_images(self, core);
}

zc_status zc_generation_new(const zc_core *core, zc_generation **out) {
    zc_world *world = core->world;
    zc_generation *self = *out = calloc(1, sizeof *self);
    zc_status status = zc_agree_on_status(world, prepare(self, core));
    if (status != ZC_OK || !self)
        return status;
    ZC_TRY(self->is_shared ? reserve_shared(self, world)
                           : zc_agree_on_status(world, reserve_private(self, world->place.rank)));
    return zc_agree_on_status(world, pin(self, world->device));
}

void zc_generation_unpin(zc_world *world, zc_generation *self) {
    if (!self || !self->pinned)
        return;
    world->device->unpin(world->device, self->pinned);
    zc_stream_drain(world->streams.collectives);
    self->pinned = NULL;
}

void zc_generation_free(zc_world *world, zc_generation **handle) {
    zc_generation *self = *handle;
    if (!self)
        return;
    zc_generation_unpin(world, self);
    zc_pages_release(self->memory, self->bytes);
    free((void *)self->stamps);
    free(self->held);
    free(self->entries);
    free(self->counts[0]);
    free(self->counts[1]);
    free(self);
    *handle = NULL;
}

const zc_snapshot_counts *zc_generation_counts(const zc_generation *self, uint64_t version, uint64_t sound_calls) {
    const zc_snapshot_counts *counts = self ? self->counts[version % 2] : NULL;
    return counts && version && counts->version == version && counts->sound_from <= sound_calls ? counts : NULL;
}

const zc_image *zc_generation_image(const zc_generation *self, int origin, const zc_snapshot_counts *counts) {
    for (int i = self && self->is_shared ? origin : 0; self && i < self->held_count; i++) {
        const zc_image *image = &self->held[i];
        if (image->origin == origin)
            return image->stamps && image->stamps[counts->version % 2] == counts->version &&
                           image->stamps[ZC_FROZEN_SECTION] == counts->frozen_version
                       ? image
                       : NULL;
    }
    return NULL;
}

void zc_generation_keep_only(zc_generation *self, uint64_t version) {
    size_t other = (version + 1) % 2;
    self->counts[other]->version = 0;
    for (int i = -1; i < self->images.ward_count; i++) {
        const zc_image *image = i < 0 ? &self->images.own : &self->images.wards[i];
        image->stamps[other] = 0;
        zc_pages_vacate(image->sections[other], zc_round_up(image->bytes[other], PAGE));
    }
}

static void forget_all(const zc_snapshots *snapshots) {
    if (snapshots->generation)
        snapshots->generation->counts[0]->version = snapshots->generation->counts[1]->version = 0;
}

void zc_snapshots_note_write(zc_snapshots *snapshots, const zc_bucket *bucket) {
    snapshots->frozen_have_changed |= !bucket->trainable;
    if (!snapshots->has_stepped)
        forget_all(snapshots);
}

void zc_snapshots_note_load(zc_snapshots *snapshots) {
    snapshots->frozen_have_changed = true;
    snapshots->has_stepped = snapshots->is_due = false;
    forget_all(snapshots);
}
