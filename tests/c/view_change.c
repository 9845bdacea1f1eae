/* The change of views alone, in one thread. A seed decides every delay, lost message, kill, freeze and join. */
#include "actors/recovery/view_change.h"

#include "tests/support/suite.h"

enum { MOST_PROCESSES = 32, MOST_PARCELS = 4096, SCHEDULES = 10000, SAMPLED_SCHEDULES = 300 };
/* In ticks of 10 ms. */
enum { TIMEOUT = 600, LAST_MISHAP = 2 * TIMEOUT, LONGEST_FREEZE = 5 * TIMEOUT / 2, CALM = 30, HORIZON = 30 * TIMEOUT };
#define TICK_S 0.01

typedef enum caller_state { TRAINS, LEAVES_WORLD, AWAITS_VIEW, FORMS_WORLD } caller_state;

typedef struct process {
    zc_view_post post;
    zc_view_change change;
    caller_state caller;
    uint64_t joined; /* the last view whose world it has entered */
    int leader;      /* whom it has last reported to; only that one's answers reach it */
    int frozen_at, wakes_at, steps_to_prove;
    int last_arrival; /* of what it has sent, since its messages keep their order */
    bool is_dead, was_hit, was_dropped, is_replaced;
} process;

typedef struct parcel {
    int from, to, arrives;
    zc_view_message message;
    zc_view *view;
} parcel;

static struct {
    uint64_t seed, random;
    int now, count, parcel_count, freezes, steady_ticks;
    zc_view_rules rules;
    process processes[MOST_PROCESSES];
    parcel parcels[MOST_PARCELS];
    zc_view *stepped; /* the last view in which a step has ended */
} job;

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            FAIL("seed %llu, tick %d: not %s", (unsigned long long)job.seed, job.now, #condition); \
    } while (0)

static int draw(int limit) {
    return (int)draw_below(&job.random, (uint64_t)limit);
}

static process *process_of(const zc_member *member) {
    return &job.processes[member->pid];
}

static bool is_awake(const process *its) {
    return !its->is_dead && its->wakes_at <= job.now;
}

/* ---- The post ---- */

static void send_parcel(zc_view_post *post, const zc_member *to, const zc_view_message *message, const zc_view *view) {
    process *sender = (process *)post;
    if (message->word == ZC_REPORT)
        sender->leader = (int)to->pid;
    if (!draw(40))
        return;
    int arrives = job.now + (draw(20) ? draw(3) : draw(8));
    sender->last_arrival = arrives > sender->last_arrival ? arrives : sender->last_arrival;
    EXPECT(job.parcel_count < MOST_PARCELS);
    job.parcels[job.parcel_count++] = (parcel){(int)(sender - job.processes), (int)to->pid, sender->last_arrival,
                                               *message, view ? zc_view_copy(view) : NULL};
}

static bool has_ended(zc_view_post *post, const zc_member *member) {
    (void)post;
    return process_of(member)->is_dead;
}

static uint64_t draw_id(zc_view_post *post) {
    (void)post;
    return draw_below(&job.random, UINT64_MAX) | 1;
}

static void deliver(void) {
    int kept = 0;
    for (int i = 0; i < job.parcel_count; i++) {
        const parcel *its = &job.parcels[i];
        process *reader = &job.processes[its->to];
        if (!reader->is_dead && (its->arrives > job.now || !is_awake(reader))) {
            if (kept++ < i)
                job.parcels[kept - 1] = *its;
            continue;
        }
        if (!reader->is_dead && (its->message.word == ZC_REPORT || reader->leader == its->from))
            zc_view_change_hear(&reader->change, &its->message, its->view);
        free(its->view);
    }
    job.parcel_count = kept;
}

/* ---- Each process's caller ---- */

static process *add_process(int rank, bool is_new) {
    EXPECT(job.count < MOST_PROCESSES);
    process *its = &job.processes[job.count];
    zc_member self = {draw_id(NULL), .node = (uint64_t)rank / 2, .pid = job.count++, .is_new = is_new};
    *its = (process){{send_parcel, has_ended, draw_id}, .caller = is_new ? LEAVES_WORLD : TRAINS, .leader = -1};
    its->change = (zc_view_change){&its->post,       self, job.rules,  .timeout_s = TIMEOUT * TICK_S,
                                   HORIZON * TICK_S, rank, .cohort = 1};
    return its;
}

/* It knows only where some members listen. */
static void add_applicant(int rank) {
    zc_view *contacts = zc_view_new(job.stepped->size);
    assert_non_null(contacts);
    for (int i = 0; i < contacts->size; i++)
        contacts->members[i] = (zc_member){(uint64_t)i + 1, .pid = job.stepped->members[i].pid};
    assert_ok(zc_view_change_start(&add_process(rank, true)->change, contacts));
}

/* As the supervisor would. */
static void watch_world(process *me) {
    const zc_view *view = me->change.view;
    for (int rank = 0; rank < view->size; rank++) {
        const process *other = process_of(&view->members[rank]);
        bool is_silent = !other->is_dead && !is_awake(other) && job.now - other->frozen_at >= TIMEOUT;
        bool has_left = other->is_dead || other->joined != view->id || other->caller == AWAITS_VIEW;
        if ((is_silent || has_left) && !draw(8))
            zc_view_change_begin(&me->change, is_silent ? rank : -1);
    }
}

static bool all_have_joined(const zc_view *view) {
    for (int rank = 0; rank < view->size; rank++)
        if (process_of(&view->members[rank])->joined != view->id)
            return false;
    return true;
}

static void run_caller(process *me) {
    zc_view_change *change = &me->change;
    if (change->phase == ZC_DISMISSED || change->phase == ZC_FAILED) {
        me->is_dead = !draw(4);
    } else if (me->caller == LEAVES_WORLD
                   ? !draw(10)
                   : me->caller == AWAITS_VIEW && change->phase == ZC_CHANGING && !change->is_ready) {
        me->caller = AWAITS_VIEW;
        zc_view_change_get_ready(change);
    } else if (me->caller == AWAITS_VIEW && change->phase == ZC_FORMING) {
        me->caller = FORMS_WORLD;
        me->joined = change->view->id;
    } else if ((me->caller == TRAINS || me->caller == FORMS_WORLD) && change->phase == ZC_CHANGING) {
        me->caller = LEAVES_WORLD;
    } else if (me->caller == FORMS_WORLD && all_have_joined(change->view) && !draw(3)) {
        me->caller = TRAINS;
        zc_view_change_run(change);
    } else if (me->caller == TRAINS) {
        watch_world(me);
    }
}

/* ---- Steps, and what must hold for them ---- */

static bool can_step(const zc_view *view) {
    for (int rank = 0; rank < view->size; rank++) {
        const process *its = process_of(&view->members[rank]);
        if (!is_awake(its) || its->caller != TRAINS || its->change.phase != ZC_RUNNING || its->joined != view->id)
            return false;
    }
    return true;
}

static void note_new_view(const zc_view *view) {
    bool inherits = false;
    EXPECT(view->epoch > job.stepped->epoch);
    EXPECT(job.rules.mode == ZC_SHRINK ? view->size % view->stages == 0 : view->size == job.rules.first_size);
    for (int rank = 0; rank < view->size; rank++) {
        const process *its = process_of(&view->members[rank]);
        EXPECT(!its->was_dropped);
        EXPECT(zc_view_find(its->change.view, view->members[rank].id) == rank);
        inherits |= zc_view_find(job.stepped, view->members[rank].id) >= 0;
    }
    EXPECT(inherits);
    for (int rank = 0; rank < job.stepped->size; rank++) {
        const zc_member *member = &job.stepped->members[rank];
        int its_rank = zc_view_find(view, member->id);
        process_of(member)->was_dropped = its_rank < 0;
        EXPECT(its_rank >= 0 || process_of(member)->was_hit || job.rules.first_stages > 1);
        EXPECT(its_rank < 0 || its_rank == rank || job.rules.mode == ZC_SHRINK);
    }
    free(job.stepped);
    job.stepped = zc_view_copy(view);
}

static void step(const zc_view *view) {
    bool regroups = false;
    if (view->id != job.stepped->id)
        note_new_view(view);
    for (int rank = 0; rank < view->size; rank++) {
        process *its = process_of(&view->members[rank]);
        its->change.was_suspended &= its->steps_to_prove-- > 0;
        regroups |= its->change.wants_growth || its->change.wants_to_leave;
    }
    for (int rank = 0; regroups && rank < view->size; rank++)
        process_of(&view->members[rank])->caller = LEAVES_WORLD;
    job.steady_ticks = regroups ? 0 : job.steady_ticks + 1;
}

/* ---- A schedule ---- */

static int count_unharmed(void) {
    int count = 0;
    for (const process *its = job.processes; its < job.processes + job.rules.first_size; its++)
        count += !its->was_hit && !its->is_dead;
    return count;
}

/* Enough of the first ranks stay unharmed that the job has no excuse to end. */
static void cause_mishap(void) {
    process *victim = &job.processes[draw(job.count)];
    int kind = draw(6);
    if (kind == 0 && job.rules.mode == ZC_SHRINK)
        add_applicant(draw(job.rules.first_size));
    if (kind == 0 || victim->was_hit || count_unharmed() - 1 < job.freezes + job.rules.first_stages + (kind > 3))
        return;
    victim->was_hit = true;
    victim->change.wants_to_leave = kind == 1 && !victim->change.self.is_new;
    victim->is_dead |= kind == 2 || kind == 3;
    if (kind > 3) {
        job.freezes++;
        victim->frozen_at = job.now;
        victim->wakes_at = job.now + draw(LONGEST_FREEZE);
    }
}

static void run_process(process *me) {
    if (me->is_dead && !me->is_replaced && job.rules.mode == ZC_REPLACE && !draw(30)) {
        me->is_replaced = true;
        add_applicant(me->change.first_rank);
    }
    if (!is_awake(me))
        return;
    zc_view_change_tick(&me->change, TICK_S);
    run_caller(me);
    if (me->caller == TRAINS && me->change.view->members[0].id == me->change.self.id && can_step(me->change.view))
        step(me->change.view);
}

static void tick(void) {
    for (process *its = job.processes; its < job.processes + job.count; its++) {
        if (its->wakes_at == job.now && job.now - its->frozen_at > TIMEOUT * 9 / 10) {
            its->change.was_suspended = true;
            its->steps_to_prove = 2;
        }
    }
    deliver();
    for (int i = 0; i < job.count; i++)
        run_process(&job.processes[i]);
    job.now++;
}

static void end_job(void) {
    for (int i = 0; i < job.parcel_count; i++)
        free(job.parcels[i].view);
    for (int i = 0; i < job.count; i++)
        zc_view_change_free(&job.processes[i].change);
    free(job.stepped);
}

static void start_job(zc_recovery_mode mode, int ranks, int stages) {
    job.now = job.count = job.parcel_count = job.freezes = job.steady_ticks = 0;
    job.rules = (zc_view_rules){mode, ranks, stages, false, 1, 1};
    job.stepped = zc_view_new(job.rules.first_size);
    assert_non_null(job.stepped);
    *job.stepped = (zc_view){1, draw_id(NULL), .size = job.rules.first_size, stages};
    for (int rank = 0; rank < job.rules.first_size; rank++)
        job.stepped->members[rank] = add_process(rank, false)->change.self;
    for (int rank = 0; rank < job.rules.first_size; rank++) {
        job.processes[rank].joined = job.stepped->id;
        assert_ok(zc_view_change_start(&job.processes[rank].change, zc_view_copy(job.stepped)));
    }
}

/* Whoever is no member by now has learnt that, or still waits to join. */
static bool has_settled(void) {
    for (const process *its = job.processes; its < job.processes + job.count; its++)
        if (!its->is_dead && !its->change.self.is_new && zc_view_find(job.stepped, its->change.self.id) < 0)
            return false;
    return job.now > LAST_MISHAP && job.steady_ticks > CALM && can_step(job.stepped);
}

static bool run_schedule(uint64_t seed) {
    job.seed = job.random = seed;
    int stages = draw(4) ? 1 : 2, ranks = stages * (2 + draw(6 / stages));
    start_job(draw(2) ? ZC_SHRINK : ZC_REPLACE, ranks, stages);
    for (int rarity = 10 << draw(7); !has_settled(); tick()) {
        EXPECT(job.now < HORIZON);
        if (job.now < LAST_MISHAP && job.count < MOST_PROCESSES / 2 && !draw(rarity))
            cause_mishap();
    }
    bool has_changed = job.stepped->epoch > 1;
    end_job();
    return has_changed;
}

TEST(one_chain_of_views_steps_whatever_the_schedule) {
    int schedules = sweep_stride() > 1 ? SAMPLED_SCHEDULES : SCHEDULES, changed = 0;
    for (int seed = 1; seed <= schedules; seed++)
        changed += run_schedule((uint64_t)seed);
    assert_true(changed > schedules / 2);
}

/* Returns how many of the first `awake` ranks go on while the others are frozen for ever. */
static int count_going_on(int ranks, int awake) {
    start_job(ZC_SHRINK, ranks, 1);
    for (process *its = job.processes + awake; its < job.processes + ranks; its++) {
        its->was_hit = true;
        its->wakes_at = HORIZON;
    }
    while (job.now < 10 * TIMEOUT)
        tick();
    int count = can_step(job.stepped) ? job.stepped->size : 0;
    end_job();
    return count;
}

TEST(fewer_than_half_do_not_go_on_while_the_others_are_only_silent) {
    assert_int_equal(count_going_on(5, 2), 0);
    assert_int_equal(count_going_on(5, 3), 3);
    assert_int_equal(count_going_on(4, 2), 2);
}

SUITE(T(one_chain_of_views_steps_whatever_the_schedule),
      T(fewer_than_half_do_not_go_on_while_the_others_are_only_silent))
