/* Plays all stages' lists through, as their callers and streams would, and knows nothing of how they were made. */
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "plan/pipeline/pipeline.h"

enum { FORWARD_DONE = 1, KEPT = 2, INPUTS_DONE = 4, WEIGHTS_DONE = 8, REDUCED = 16, INPUT_HELD = 32 };

/* A layer's input, or the gradient of that. */
typedef struct flow {
    bool emitted, on_its_way, present;
    double emitted_at, sent_at, asked_at, present_at;
} flow;

typedef struct cell {
    flow flows[2];
    unsigned facts;
} cell;

typedef struct player {
    size_t next, streamed, queued; /* actions that the caller and the stream have passed; transfers between the two */
    double host_time, stream_time;
    uint64_t bytes, peak;
} player;

typedef struct play {
    const zc_pipeline *pipeline;
    const zc_lists *lists;
    const double *times; /* without them, every pass waits for its stream */
    cell *cells;
    player *players;
    int *holds, *part_lengths;
} play;

static cell *cell_at(const play *p, int layer, int micro_batch) {
    return &p->cells[(size_t)micro_batch * (size_t)p->pipeline->layer_count + (size_t)layer];
}

static flow *flow_of(const play *p, const zc_action *action, int layer) {
    return &cell_at(p, layer, action->micro_batch)->flows[action->pass != ZC_FORWARD];
}

static zc_status refuse(int stage, const zc_action *action, const char *why) {
    static const char *const names[] = {"gather", "pass", "reduction", "release", "send", "receive"};
    return ZC_FAIL(ZC_ERR_INPUT, "the schedule is unsound: on stage %d, the %s of layer %d for micro-batch %d %s",
                   stage, names[action->kind], action->layer, action->micro_batch, why);
}

static void take(player *me, uint64_t bytes) {
    me->bytes += bytes;
    me->peak = zc_max(me->peak, me->bytes);
}

static uint64_t input_bytes(const play *p, int layer) {
    return layer > 0 && layer < p->pipeline->layer_count ? p->pipeline->layers[layer].input_bytes : 0;
}

static void emit(const play *p, int stage, const zc_action *action) {
    bool forward = action->pass == ZC_FORWARD;
    int layer = action->layer + forward, taker = action->layer + (forward ? 1 : -1);
    if (taker < 0 || taker == p->pipeline->layer_count || action->discards)
        return;
    player *me = &p->players[stage];
    take(me, input_bytes(p, layer));
    *flow_of(p, action, layer) =
        (flow){true, false, zc_pipeline_stage(p->pipeline, taker) == stage, me->host_time, .present_at = me->host_time};
}

static void account(const play *p, int stage, const zc_action *action) {
    player *me = &p->players[stage];
    cell *its = cell_at(p, action->layer, action->micro_batch);
    uint64_t kept = p->pipeline->layers[action->layer].kept_bytes, input = input_bytes(p, action->layer);
    if (action->pass == ZC_FORWARD) {
        take(me, kept + (its->facts & INPUT_HELD && p->pipeline->offloads_inputs ? input : 0));
        emit(p, stage, action);
        its->facts = FORWARD_DONE | (action->keeps ? KEPT : 0) | (action->holds_input ? INPUT_HELD : 0);
        its->flows[0].present = action->keeps || action->holds_input;
        me->bytes -= action->keeps ? 0 : kept + (action->holds_input && !p->pipeline->offloads_inputs ? 0 : input);
        return;
    }
    if (action->pass & ZC_BACKWARD_INPUTS)
        emit(p, stage, action);
    its->facts |=
        (action->pass & ZC_BACKWARD_INPUTS ? INPUTS_DONE : 0) | (action->pass & ZC_BACKWARD_WEIGHTS ? WEIGHTS_DONE : 0);
    me->bytes -= action->pass & ZC_BACKWARD_WEIGHTS ? kept + input + input_bytes(p, action->layer + 1) : 0;
}

static zc_status run_pass(const play *p, int stage, const zc_action *action, bool *waits) {
    player *me = &p->players[stage];
    unsigned facts = cell_at(p, action->layer, action->micro_batch)->facts;
    bool forward = action->pass == ZC_FORWARD,
         is_fed = forward ? action->layer > 0 : action->layer + 1 < p->pipeline->layer_count;
    const flow *input = is_fed ? flow_of(p, action, action->layer + !forward) : &(flow){.present = true};
    unsigned expected = forward ? (action->replays ? FORWARD_DONE : 0)
                                : FORWARD_DONE | KEPT | (action->pass == ZC_BACKWARD_WEIGHTS ? INPUTS_DONE : 0);
    if ((facts & ~(unsigned)INPUT_HELD) != expected)
        return refuse(stage, action, "is out of turn");
    if (!p->holds[action->layer])
        return refuse(stage, action, "lacks its weights");
    if (!input->present && !input->on_its_way)
        return refuse(stage, action, "lacks its input");
    if ((*waits = !input->present || (!p->times && me->queued)))
        return ZC_OK;
    me->host_time = fmax(me->host_time, input->present_at);
    for (int i = 0; p->times && i < 3; i++)
        if (i ? action->pass & i : forward)
            me->host_time += p->times[i] / p->part_lengths[p->pipeline->layers[action->layer].part];
    account(p, stage, action);
    return ZC_OK;
}

/* A caller learns the shapes of what it receives when the sender's pass ends. */
static zc_status queue_transfer(const play *p, int stage, const zc_action *action, bool *waits) {
    player *me = &p->players[stage];
    flow *its = flow_of(p, action, action->layer);
    if (action->kind == ZC_DO_SEND && !its->emitted)
        return refuse(stage, action, "comes before its data");
    if (its->present)
        return refuse(stage, action, "is not needed");
    if ((*waits = !its->emitted))
        return ZC_OK;
    me->host_time = fmax(me->host_time, its->emitted_at);
    *(action->kind == ZC_DO_SEND ? &its->sent_at : &its->asked_at) = me->host_time;
    its->on_its_way |= action->kind == ZC_DO_RECEIVE;
    take(me, action->kind == ZC_DO_RECEIVE ? input_bytes(p, action->layer) : 0);
    me->queued++;
    return ZC_OK;
}

static zc_status run_action(const play *p, int stage, const zc_action *action, bool *waits) {
    bool is_transfer = action->kind >= ZC_DO_SEND;
    if (action->layer < is_transfer || action->layer >= p->pipeline->layer_count || action->micro_batch < 0 ||
        action->micro_batch >= p->lists->micro_batches)
        return refuse(stage, action, "is out of range");
    bool is_for_earlier = is_transfer && (action->kind == ZC_DO_SEND) == (action->pass == ZC_FORWARD);
    if (zc_pipeline_stage(p->pipeline, action->layer - is_for_earlier) != stage)
        return refuse(stage, action, "belongs to another stage");
    if (is_transfer)
        return queue_transfer(p, stage, action, waits);
    if (action->kind == ZC_DO_PASS)
        return run_pass(p, stage, action, waits);
    if (action->kind != ZC_DO_REDUCE) {
        p->holds[action->layer] += action->kind == ZC_DO_GATHER ? 1 : -1;
        return p->holds[action->layer] < 0 ? refuse(stage, action, "has no gather") : ZC_OK;
    }
    unsigned *facts = &cell_at(p, action->layer, action->micro_batch)->facts;
    if ((*facts & (WEIGHTS_DONE | REDUCED)) != WEIGHTS_DONE ||
        (action->micro_batch && !(cell_at(p, action->layer, action->micro_batch - 1)->facts & REDUCED)))
        return refuse(stage, action, "is out of turn");
    *facts |= REDUCED;
    return ZC_OK;
}

static const zc_action *stream_head(const play *p, int stage) {
    player *me = &p->players[stage];
    while (me->streamed < me->next && p->lists->actions[me->streamed].kind < ZC_DO_SEND)
        me->streamed++;
    return me->queued ? &p->lists->actions[me->streamed] : NULL;
}

static bool run_transfer(const play *p, int stage) {
    const zc_action *send = stream_head(p, stage);
    if (!send || send->kind != ZC_DO_SEND)
        return false;
    int peer = zc_action_peer(p->pipeline, send);
    const zc_action *receive = stream_head(p, peer);
    if (!receive || receive->kind != ZC_DO_RECEIVE || receive->pass != send->pass || receive->layer != send->layer ||
        receive->micro_batch != send->micro_batch)
        return false;
    player *ends[] = {&p->players[stage], &p->players[peer]};
    flow *its = flow_of(p, send, send->layer);
    its->present = true;
    its->present_at = fmax(fmax(its->sent_at, its->asked_at), fmax(ends[0]->stream_time, ends[1]->stream_time));
    ends[0]->bytes -= input_bytes(p, send->layer);
    for (size_t i = 0; i < ZC_COUNT_OF(ends); i++) {
        ends[i]->stream_time = its->present_at;
        ends[i]->streamed++;
        ends[i]->queued--;
    }
    return true;
}

static zc_status check_the_end(const play *p) {
    const zc_lists *lists = p->lists;
    for (int stage = 0; stage < p->pipeline->stages; stage++) {
        const zc_action *stuck = stream_head(p, stage);
        if (stuck || p->players[stage].next < lists->starts[stage + 1])
            return refuse(stage, stuck ? stuck : &lists->actions[p->players[stage].next], "waits for ever");
    }
    for (int layer = 0; layer < p->pipeline->layer_count; layer++)
        for (int k = 0; k < lists->micro_batches; k++)
            if (p->holds[layer] || !(cell_at(p, layer, k)->facts & (lists->trains ? REDUCED : FORWARD_DONE)))
                return refuse(
                    zc_pipeline_stage(p->pipeline, layer),
                    &(zc_action){p->holds[layer] ? ZC_DO_RELEASE : ZC_DO_PASS, .layer = layer, .micro_batch = k},
                    "is missing");
    return ZC_OK;
}

static zc_status play_through(const play *p) {
    for (int layer = 0; layer < p->pipeline->layer_count; layer++)
        p->part_lengths[p->pipeline->layers[layer].part]++;
    for (int stage = 0; stage < p->pipeline->stages; stage++)
        p->players[stage].next = p->players[stage].streamed = p->lists->starts[stage];
    for (bool moved = true; moved;) {
        moved = false;
        for (int stage = 0; stage < p->pipeline->stages; stage++) {
            player *me = &p->players[stage];
            for (bool waits = false; !waits && me->next < p->lists->starts[stage + 1]; me->next += !waits) {
                ZC_TRY(run_action(p, stage, &p->lists->actions[me->next], &waits));
                moved |= !waits;
            }
            moved |= run_transfer(p, stage);
        }
    }
    return check_the_end(p);
}

static zc_status play_lists(play p, uint64_t *peaks, double *last_end) {
    size_t layers = (size_t)p.pipeline->layer_count;
    p.cells = calloc(layers * (size_t)p.lists->micro_batches, sizeof *p.cells);
    p.players = calloc((size_t)p.pipeline->stages, sizeof *p.players);
    p.holds = calloc(2 * layers, sizeof *p.holds);
    p.part_lengths = p.holds ? p.holds + layers : NULL;
    zc_status status = p.cells && p.players && p.holds ? play_through(&p) : ZC_NO_MEMORY();
    for (int stage = 0; status == ZC_OK && stage < p.pipeline->stages; stage++) {
        if (peaks)
            peaks[stage] = p.players[stage].peak;
        *last_end = fmax(*last_end, p.players[stage].host_time);
    }
    free(p.cells);
    free(p.players);
    free(p.holds);
    return status;
}

zc_status zc_lists_check(const zc_pipeline *pipeline, const zc_lists *lists, uint64_t *peaks) {
    return play_lists((play){pipeline, lists}, peaks, &(double){0});
}

zc_status zc_lists_idle_share(const zc_pipeline *pipeline, const zc_lists *lists, const double times[3],
                              double *share) {
    double end = 0, part = times[0] + (lists->trains ? times[1] + times[2] : 0);
    ZC_TRY(play_lists((play){pipeline, lists, times}, NULL, &end));
    *share = end / (part * lists->micro_batches * pipeline->chunks) - 1;
    return ZC_OK;
}

zc_status zc_pipeline_measure(const zc_pipeline *pipeline, int micro_batches, bool trains, uint64_t *peaks) {
    zc_lists lists;
    zc_status status = zc_lists_make(pipeline, micro_batches, trains, &lists);
    if (status == ZC_OK)
        status = zc_lists_check(pipeline, &lists, peaks);
    zc_lists_free(&lists);
    return status;
}
