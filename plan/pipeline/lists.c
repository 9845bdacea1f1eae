/* Spells a stage's turns out layer by layer, and merges its transfers in.
 *
 * Sends have no buffer, and share one stream with the collectives. So each transfer gets a time in the schedule's
 * theory, and both ends issue theirs in the order of those times, which no cycle of waits can come from. That time is
 * the start of the pass that needs the data; or, if the data is there by then, of the pass before, so that the transfer
 * runs beside that one. */
#include <stdlib.h>

#include "plan/pipeline/pipeline.h"

enum { MOST_ACTIONS_PER_PASS = 18 };

typedef struct transfer {
    int time, stage;
    size_t number; /* breaks ties alike on both ends */
    zc_action action;
} transfer;

typedef struct maker {
    const zc_pipeline *pipeline;
    zc_lists *lists;
    zc_turn *turns;
    size_t turn_count, transfer_count, count;
    transfer *transfers;
    int *firsts; /* each part's first layer, and then the end */
    int *ends;   /* of each micro-batch's forward and backward passes over each part */
} maker;

static void add(maker *m, zc_action_kind kind, zc_action action) {
    action.kind = kind;
    m->lists->actions[m->count++] = action;
}

static void add_pass(maker *m, zc_action action) {
    add(m, ZC_DO_GATHER, action);
    add(m, ZC_DO_PASS, action);
    add(m, ZC_DO_RELEASE, action);
    if (action.pass & ZC_BACKWARD_WEIGHTS)
        add(m, ZC_DO_REDUCE, action);
}

static void add_turn(maker *m, const zc_turn *turn) {
    const zc_pipe_layer *layers = m->pipeline->layers;
    int first = m->firsts[turn->part], end = m->firsts[turn->part + 1];
    bool trains = m->lists->trains;
    for (int layer = first; turn->pass == ZC_FORWARD && layer < end; layer++)
        add_pass(m, (zc_action){.layer = layer,
                                .micro_batch = turn->micro_batch,
                                .keeps = trains && layers[layer].run_start == ZC_NOT_RECOMPUTED,
                                .holds_input = trains && layers[layer].run_start == layer});
    for (int layer = end - 1; turn->pass != ZC_FORWARD && layer >= first; layer--) {
        int start = layers[layer].run_start;
        bool ends_run = start != ZC_NOT_RECOMPUTED && (layer + 1 == end || layers[layer + 1].run_start != start);
        for (int again = start; ends_run && turn->pass & ZC_BACKWARD_INPUTS && again <= layer; again++)
            add_pass(m, (zc_action){.layer = again,
                                    .micro_batch = turn->micro_batch,
                                    .keeps = true,
                                    .replays = true,
                                    .discards = again == layer});
        add_pass(m, (zc_action){.pass = turn->pass, .layer = layer, .micro_batch = turn->micro_batch});
    }
}

static int part_count(const maker *m) {
    return m->pipeline->stages * m->pipeline->chunks;
}

static int *end_of(const maker *m, const zc_turn *turn, int part) {
    return &m->ends[((size_t)turn->micro_batch * 2 + (turn->pass != ZC_FORWARD)) * (size_t)part_count(m) +
                    (size_t)part];
}

static void list_transfer(maker *m, size_t index) {
    const zc_turn *turn = &m->turns[index];
    bool forward = turn->pass == ZC_FORWARD;
    int source = turn->part + (forward ? -1 : 1), stages = m->pipeline->stages;
    if (turn->pass == ZC_BACKWARD_WEIGHTS || source < 0 || source == part_count(m))
        return;
    bool is_early = index % m->turn_count && turn[-1].start > *end_of(m, turn, source);
    transfer both = {is_early ? turn[-1].start : turn->start,
                     turn->part % stages,
                     index,
                     {ZC_DO_RECEIVE, forward ? ZC_FORWARD : ZC_BACKWARD, m->firsts[forward ? turn->part : source],
                      turn->micro_batch}};
    m->transfers[m->transfer_count++] = both;
    both.stage = source % stages;
    both.action.kind = ZC_DO_SEND;
    m->transfers[m->transfer_count++] = both;
}

static int by_stage_and_time(const void *left, const void *right) {
    const transfer *a = left, *b = right;
    if (a->stage != b->stage || a->time != b->time)
        return a->stage != b->stage ? a->stage - b->stage : a->time - b->time;
    return (a->number > b->number) - (a->number < b->number);
}

static void merge(maker *m) {
    size_t all = m->turn_count * (size_t)m->pipeline->stages;
    for (int layer = m->pipeline->layer_count - 1; layer >= 0; layer--)
        m->firsts[m->pipeline->layers[layer].part] = layer;
    m->firsts[part_count(m)] = m->pipeline->layer_count;
    for (const zc_turn *turn = m->turns; turn < m->turns + all; turn++)
        if (turn->pass != ZC_BACKWARD_WEIGHTS)
            *end_of(m, turn, turn->part) = turn->end;
    for (size_t i = 0; i < all; i++)
        list_transfer(m, i);
    qsort(m->transfers, m->transfer_count, sizeof *m->transfers, by_stage_and_time);
    const transfer *next = m->transfers, *end = next + m->transfer_count;
    for (int stage = 0; stage < m->pipeline->stages; stage++) {
        for (size_t i = 0; i <= m->turn_count; i++) {
            const zc_turn *turn = &m->turns[(size_t)stage * m->turn_count + i];
            for (; next < end && next->stage == stage && (i == m->turn_count || next->time < turn->end); next++)
                add(m, next->action.kind, next->action);
            if (i < m->turn_count)
                add_turn(m, turn);
        }
        m->lists->starts[stage + 1] = m->count;
    }
}

zc_status zc_lists_make(const zc_pipeline *pipeline, int micro_batches, bool trains, zc_lists *lists) {
    maker m = {pipeline, lists};
    *lists = (zc_lists){micro_batches, trains};
    zc_status status = zc_pipeline_order(pipeline, micro_batches, trains, &m.turns, &m.turn_count);
    if (status == ZC_OK) {
        size_t parts = (size_t)part_count(&m), rounds = (size_t)micro_batches;
        lists->actions = calloc(rounds * (size_t)pipeline->layer_count * MOST_ACTIONS_PER_PASS, sizeof(zc_action));
        lists->starts = calloc((size_t)pipeline->stages + 1, sizeof(size_t));
        m.transfers = calloc(4 * rounds * parts, sizeof(transfer));
        m.firsts = calloc(parts + 1, sizeof(int));
        m.ends = calloc(2 * rounds * parts, sizeof(int));
        status = lists->actions && lists->starts && m.transfers && m.firsts && m.ends ? ZC_OK : ZC_NO_MEMORY();
    }
    if (status == ZC_OK)
        merge(&m);
    free(m.turns);
    free(m.transfers);
    free(m.firsts);
    free(m.ends);
    return status;
}

void zc_lists_free(zc_lists *lists) {
    free(lists->actions);
    free(lists->starts);
    *lists = (zc_lists){0};
}
