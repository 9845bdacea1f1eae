#include "actors/recovery/view.h"

#include <stdlib.h>
#include <string.h>

zc_view *zc_view_new(int size) {
    zc_view *view = calloc(1, zc_view_bytes(size));
    if (view)
        view->size = size;
    return view;
}

zc_view *zc_view_copy(const zc_view *view) {
    zc_view *copy = zc_view_new(view->size);
    return copy ? memcpy(copy, view, zc_view_bytes(view->size)) : NULL;
}

int zc_view_find(const zc_view *view, uint64_t id) {
    for (int rank = 0; view && id && rank < view->size; rank++)
        if (view->members[rank].id == id)
            return rank;
    return -1;
}

bool zc_view_is_later(const zc_view *view, uint64_t epoch, uint64_t id) {
    return view->epoch != epoch ? view->epoch > epoch : view->id > id;
}

static int first_on_node(const zc_view *view, int rank) {
    int first = 0;
    while (view->members[first].node != view->members[rank].node)
        first++;
    return first;
}

/* The next rank of the same node, in a circle. */
static int next_on_node(const zc_view *view, int rank) {
    int next = (rank + 1) % view->size;
    while (view->members[next].node != view->members[rank].node)
        next = (next + 1) % view->size;
    return next;
}

void zc_view_guardians(const zc_view *view, int *guardians) {
    for (int first = 0, next; first < view->size; first = next ? next : view->size) {
        for (next = (first + 1) % view->size; first_on_node(view, next) != next;)
            next = (next + 1) % view->size;
        int rank = first, guardian = next;
        do {
            guardians[rank] = next == first ? -1 : guardian;
            guardian = next_on_node(view, guardian);
        } while ((rank = next_on_node(view, rank)) != first);
    }
}

/* ---- The next view ---- */

typedef struct choice {
    const zc_view *view;
    const zc_view_rules *rules;
    const zc_applicant *applicants;
    int applicant_count;
    int *guardians;
    bool *stays; /* for each member, and then for each applicant */
    int groups;  /* the pipeline stages where ranks keep theirs, and otherwise 1 */
} choice;

static int group_of(const choice *c, int index) {
    int size = c->view->size;
    return index < size ? index / (size / c->groups)
                        : c->applicants[index - size].rank / (c->rules->first_size / c->groups);
}

static const zc_member *member_at(const choice *c, int index) {
    return index < c->view->size ? &c->view->members[index] : &c->applicants[index - c->view->size].member;
}

static int count_staying(const choice *c, int group) {
    int count = 0;
    for (int i = 0; i < c->view->size + c->applicant_count; i++)
        count += c->stays[i] && group_of(c, i) == group;
    return count;
}

static bool holds_images(const choice *c, int rank) {
    return c->stays[rank] && !c->view->members[rank].is_new;
}

/* Whether every image that this member has is also with another that stays. */
static bool can_spare(const choice *c, int rank) {
    bool is_shared = c->guardians[rank] < 0, has_other = false;
    if (c->view->members[rank].is_new)
        return true;
    for (int other = 0; other < c->view->size; other++) {
        bool is_partner = other != rank && (is_shared || other == c->guardians[rank] || c->guardians[other] == rank);
        if (is_partner && !is_shared && !holds_images(c, other))
            return false;
        has_other |= is_partner && holds_images(c, other);
    }
    return has_other;
}

static bool fits_place(const zc_view_rules *rules, int wanted, int rank) {
    int stage_ranks = rules->first_size / rules->first_stages;
    return !rules->keeps_place ||
           (wanted / stage_ranks == rank / stage_ranks && (wanted - rank) % rules->inner_ranks == 0 &&
            (wanted - rank) % rules->expert_ranks == 0);
}

/* An applicant gets the rank that it was started for, and failing that any that it fits. */
static void fill_vacancies(const choice *c, zc_view *next) {
    bool *is_placed = c->stays + c->view->size;
    for (int rank = 0; rank < c->view->size; rank++)
        next->members[rank] =
            c->stays[rank] ? c->view->members[rank] : (zc_member){.node = c->view->members[rank].node};
    for (int is_exact = 1; is_exact >= 0; is_exact--) {
        for (int rank = 0; rank < next->size; rank++) {
            for (int i = 0; !next->members[rank].id && i < c->applicant_count; i++) {
                int wanted = c->applicants[i].rank;
                if (is_placed[i] || !(is_exact ? wanted == rank : fits_place(c->rules, wanted, rank)))
                    continue;
                next->members[rank] = c->applicants[i].member;
                is_placed[i] = true;
            }
        }
    }
    next->size = c->view->size;
    next->stages = c->view->stages;
}

/* Applicants go first, then members that can be spared, and last those whose state a checkpoint must replace. */
static void drop_surplus(const choice *c, int group, int surplus) {
    for (int is_careful = 1; is_careful >= 0; is_careful--) {
        for (int i = c->view->size + c->applicant_count - 1; surplus && i >= 0; i--) {
            if (!c->stays[i] || group_of(c, i) != group || (is_careful && i < c->view->size && !can_spare(c, i)))
                continue;
            c->stays[i] = false;
            surplus--;
        }
    }
}

/* The ranks of a node stay together, which lets them share memory and sum their gradients first. */
static void append_group(const choice *c, int group, zc_view *next) {
    int total = c->view->size + c->applicant_count;
    for (int first = 0; first < total; first++) {
        if (!c->stays[first] || group_of(c, first) != group)
            continue;
        for (int i = first; i < total; i++) {
            if (!c->stays[i] || group_of(c, i) != group || member_at(c, i)->node != member_at(c, first)->node)
                continue;
            next->members[next->size++] = *member_at(c, i);
            c->stays[i] = false;
        }
    }
}

static zc_status close_ranks(const choice *c, zc_view *next) {
    int fewest = ZC_MAX_VIEW / c->groups;
    for (int i = 0; i < c->applicant_count; i++)
        c->stays[c->view->size + i] = true;
    for (int group = 0; group < c->groups; group++) {
        int count = count_staying(c, group);
        if (!count)
            return ZC_FAIL(ZC_ERR_PEER,
                           "no rank is left that has the layers of pipeline stage %d; zerocast.recovery = replace "
                           "would wait for a new one",
                           group);
        fewest = count < fewest ? count : fewest;
    }
    next->stages = c->groups > 1 || fewest > c->rules->first_stages ? c->rules->first_stages : fewest;
    fewest -= c->groups > 1 ? 0 : fewest % next->stages;
    for (int group = 0; group < c->groups; group++)
        drop_surplus(c, group, count_staying(c, group) - fewest);
    next->size = 0;
    for (int group = 0; group < c->groups; group++)
        append_group(c, group, next);
    return ZC_OK;
}

static zc_status choose(const choice *c, const zc_presence *presences, zc_view *next) {
    bool replaces = c->rules->mode == ZC_REPLACE;
    zc_view_guardians(c->view, c->guardians);
    for (int rank = 0; rank < c->view->size; rank++)
        c->stays[rank] = c->view->members[rank].id && (presences[rank] == ZC_READY || presences[rank] == ZC_LEAVING);
    for (int rank = 0; rank < c->view->size; rank++)
        if (presences[rank] == ZC_LEAVING && can_spare(c, rank) &&
            (replaces || count_staying(c, group_of(c, rank)) > 1))
            c->stays[rank] = false;
    if (!replaces)
        return close_ranks(c, next);
    fill_vacancies(c, next);
    return ZC_OK;
}

zc_status zc_view_choose(const zc_view *view, const zc_view_rules *rules, const zc_presence *presences,
                         const zc_applicant *applicants, int applicant_count, zc_view **next) {
    int total = view->size + applicant_count;
    choice c = {view,
                rules,
                applicants,
                applicant_count,
                calloc((size_t)view->size, sizeof(int)),
                calloc((size_t)total, sizeof(bool)),
                rules->keeps_place ? view->stages : 1};
    *next = zc_view_new(total);
    zc_status status = *next && c.guardians && c.stays ? choose(&c, presences, *next) : ZC_NO_MEMORY();
    free(c.guardians);
    free(c.stays);
    if (status != ZC_OK) {
        free(*next);
        *next = NULL;
    }
    return status;
}
