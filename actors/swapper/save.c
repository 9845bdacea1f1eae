#include "actors/swapper/save.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>

#include "storage/checkpoint/reader.h"

enum { BLOCK = ZC_CHECKED_BLOCK, BATCH = 8, MOST_IN_FLIGHT = 64 };
enum { SYNCING, COMMITTING, LEAVING };

typedef struct chore {
    zc_save_job *job;
    int rank;
    size_t first, end;
} chore;

static uint32_t own_address(const zc_saver *self) {
    return zc_address(self->context->engine, ZC_SWAPPER);
}

/* The tail counts as one. */
static size_t block_count(const zc_save_job *job) {
    return job->payload / BLOCK + 1;
}

static char *block_memory(const zc_save_job *job, size_t block) {
    return block + 1 == block_count(job) ? job->tail : job->ring + block % job->slots * BLOCK;
}

static void note_failure(zc_save_job *job, int rank, int error) {
    if (!job->outcome.failure[0])
        snprintf(job->outcome.failure, sizeof job->outcome.failure, "rank %d cannot write %s: %s", rank,
                 job->volume.files[0].name, strerror(error));
}

static void fill_block(zc_saver *self, size_t block) {
    const zc_save_job *job = self->job;
    const zc_context *context = self->context;
    uint64_t begin = (uint64_t)block * BLOCK, end = begin + BLOCK;
    for (; self->segment < job->segment_count && job->segments[self->segment].at < end; self->segment++) {
        const zc_segment *segment = &job->segments[self->segment];
        uint64_t from = zc_max(begin, segment->at), bytes = zc_min(end, segment->at + segment->bytes) - from,
                 skip = from - segment->at;
        zc_copy copy = segment->from;
        copy.values = block_memory(job, block) + (from - begin);
        copy.first += skip / zc_dtype_size(copy.dtype);
        copy.count = bytes / zc_dtype_size(copy.dtype);
        zc_device *device = segment->is_on_device ? context->device : context->cpu;
        if (segment->attached)
            device->copy(device, context->streams.downloads, copy.values, (const char *)segment->from.values + skip,
                         bytes);
        else
            zc_swap_copy(self->swapping, copy, false, context->streams.downloads);
        if (segment->at + segment->bytes > end)
            return;
    }
}

static void sum_now(void *payload) {
    const chore *task = payload;
    zc_save_job *job = task->job;
    const zc_kernels *kernels = job->volume.kernels;
    for (size_t block = task->first; block < task->end; block++)
        job->checksums[block] =
            kernels->checksum(block_memory(job, block), zc_min(BLOCK, job->payload - block * BLOCK), 0);
    if (task->end < block_count(job))
        return;
    size_t count = (job->payload + BLOCK - 1) / BLOCK;
    uint64_t header = kernels->checksum(job->header + sizeof header, job->header_bytes - sizeof header, 0);
    job->checksums[count] = kernels->checksum(job->checksums, count * sizeof header, header);
    memcpy(job->tail + job->payload % BLOCK, job->checksums, (count + 1) * sizeof header);
}

static void sync_now(void *payload) {
    const chore *task = payload;
    zc_save_job *job = task->job;
    int fd = job->volume.files[0].fd;
    if (ftruncate(fd, (off_t)(job->header_bytes + job->payload / BLOCK * BLOCK + job->tail_bytes)) != 0 ||
        fsync(fd) != 0)
        note_failure(job, task->rank, errno);
}

static void commit_now(void *payload) {
    zc_save_job *job = ((chore *)payload)->job;
    if (((chore *)payload)->rank == 0 && !job->outcome.failure[0] &&
        zc_commit_finish(&job->commit, &job->outcome.committed) != ZC_OK)
        snprintf(job->outcome.failure, sizeof job->outcome.failure, "%s", zc_last_error());
}

static void leave_now(void *payload) {
    const zc_save_job *job = ((chore *)payload)->job;
    if (job->outcome.committed)
        return;
    unlink(job->volume.files[0].name);
    if (((chore *)payload)->rank == 0)
        zc_commit_abandon(&job->commit);
    rmdir(dirname(job->volume.files[0].name));
}

static void start_chore(const zc_saver *self, zc_queue_task task, size_t first, size_t end,
                        const zc_message *afterwards) {
    zc_queue_add(self->job->chores->queue, task, &(chore){self->job, self->context->rank, first, end}, sizeof(chore),
                 NULL, 0);
    zc_send_when_passed(self->actor, self->job->chores, afterwards);
}

static void start_phase(zc_saver *self, int phase) {
    static const zc_queue_task tasks[] = {sync_now, commit_now, leave_now};
    self->phase = phase;
    self->is_talking = false;
    start_chore(self, tasks[phase], 0, 0, ZC_MESSAGE(CHORE_DONE, own_address(self), 0));
}

static void keep_blocks_moving(zc_saver *self) {
    const zc_save_job *job = self->job;
    size_t total = block_count(job), batch = zc_min(BATCH, job->slots), room = self->written + job->slots;
    size_t end = room + 1 >= total ? total : room;
    if (end > self->queued && (end == total || end - self->queued >= batch)) {
        for (; self->queued < end; self->queued++)
            fill_block(self, self->queued);
        zc_send_when_done(self->actor, self->context->streams.downloads, ZC_MESSAGE(FILLED, own_address(self), end));
    }
    while (self->summing < self->filled && self->summing < self->written + MOST_IN_FLIGHT) {
        size_t first = self->summing;
        self->summing = zc_min(first + BATCH, self->filled);
        start_chore(self, sum_now, first, self->summing, ZC_MESSAGE(SUMMED, own_address(self), first, self->summing));
    }
}

/* The header has ticket 1, and each block the next. */
static void write_out(zc_saver *self, uint64_t offset, char *memory, size_t bytes) {
    zc_move move = {
        ZC_SAVING_LANE, ++self->moves, true, &self->job->volume, offset, NULL, zc_round_up(bytes, ZC_SECTOR)};
    move.memory = memory;
    if (!zc_mover_add(self->mover, &move))
        zc_fault_raise(self->context->fault, ZC_ERR_MEMORY, "rank %d is out of memory", self->context->rank);
}

void zc_saver_end_move(zc_saver *self, const zc_move *move) {
    if (move->error)
        note_failure(self->job, self->context->rank, move->error);
    uint64_t oldest = zc_mover_oldest(self->mover, ZC_SAVING_LANE), ended = oldest ? oldest - 1 : self->moves;
    self->written = ended ? ended - 1 : 0;
    if (self->written == block_count(self->job))
        start_phase(self, SYNCING);
    else
        keep_blocks_moving(self);
}

/* After as many rounds as there are links, each rank has heard of all. The least sentence wins, so they agree. */
static void talk(zc_saver *self) {
    zc_save_outcome *mine = &self->job->outcome;
    for (; self->round < zc_link_count(self->context->comm->size); self->round++, self->has_told = false) {
        zc_message *word =
            ZC_MESSAGE(SAVE_WORD, own_address(self), (uint64_t)self->phase, (uint64_t)self->round, mine->committed);
        word->bytes = mine->failure;
        word->size = strlen(mine->failure);
        if (!self->has_told)
            self->actor->post->send_peer(self->actor->post, self->round, word);
        self->has_told = true;
        if (!self->heard[self->phase][self->round].present)
            return;
        const zc_save_outcome *theirs = &self->heard[self->phase][self->round].outcome;
        self->heard[self->phase][self->round].present = false;
        mine->committed |= theirs->committed;
        if (theirs->failure[0] && (!mine->failure[0] || strcmp(theirs->failure, mine->failure) < 0))
            memcpy(mine->failure, theirs->failure, sizeof mine->failure);
    }
    start_phase(self, self->phase + 1);
}

static bool hear(zc_saver *self, const zc_message *word) {
    const zc_save_word_message *its = &word->save_word;
    if (its->phase >= LEAVING || its->round >= ZC_MAX_LINKS)
        return false;
    zc_save_outcome *outcome = &self->heard[its->phase][its->round].outcome;
    self->heard[its->phase][its->round].present = true;
    outcome->committed = its->is_committed;
    snprintf(outcome->failure, sizeof outcome->failure, "%.*s", (int)word->size, word->size ? word->bytes : "");
    if (self->is_talking)
        talk(self);
    return true;
}

static void end_chore(zc_saver *self) {
    if (self->phase == LEAVING) {
        self->job = NULL;
        zc_send(self->actor, ZC_MESSAGE(SAVED, zc_client_of(own_address(self)), 0));
        return;
    }
    self->round = 0;
    self->is_talking = true;
    talk(self);
}

bool zc_saver_handle(zc_saver *self, const zc_message *message) {
    zc_save_job *job = self->job;
    switch (message->type) {
    case ZC_MSG_SAVE:
        self->job = job = message->save.job;
        self->segment = self->queued = self->filled = self->summing = self->written = self->moves = 0;
        write_out(self, 0, job->header, job->header_bytes);
        keep_blocks_moving(self);
        return true;
    case ZC_MSG_FILLED:
        self->filled = message->filled.blocks;
        if (self->filled == block_count(job))
            zc_send(self->actor, ZC_MESSAGE(DONE, ZC_TO_CALLER, 0));
        keep_blocks_moving(self);
        return true;
    case ZC_MSG_SUMMED:
        for (size_t block = message->summed.first; block < message->summed.end; block++)
            write_out(self, job->header_bytes + block * BLOCK, block_memory(job, block),
                      block + 1 == block_count(job) ? job->tail_bytes : BLOCK);
        return true;
    case ZC_MSG_CHORE_DONE:
        end_chore(self);
        return true;
    default:
        return message->type == ZC_MSG_SAVE_WORD && hear(self, message);
    }
}
