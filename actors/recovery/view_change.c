#include "actors/recovery/view_change.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Seconds between reports, and of silence after which it is asked whether a process has ended. */
#define REPORT_PERIOD_S 0.1
#define DOUBT_S 0.25
#define SUSPENDED "this rank was suspended for as long as zerocast.timeout_s, so the job may have given it up for lost"

/* What this rank knows of a member, in this view. */
typedef struct zc_standing {
    zc_presence presence;
    double silence;
    bool is_suspect, was_suspended;
} standing;

static int own_rank(const zc_view_change *self) {
    return zc_view_find(self->view, self->self.id);
}

static bool is_lost(const standing *its) {
    return its->presence == ZC_SILENT || its->presence == ZC_ENDED;
}

static bool is_over(const zc_view_change *self) {
    return self->phase == ZC_DISMISSED || self->phase == ZC_FAILED;
}

/* -1 if an applicant has given up on all. */
static int leader_of(const zc_view_change *self) {
    const zc_member *members = self->view->members;
    int leader = -1;
    for (int rank = 0; rank < self->view->size; rank++)
        if (members[rank].id && !is_lost(&self->standings[rank]) &&
            (leader < 0 || members[rank].since < members[leader].since))
            leader = rank;
    return leader;
}

static bool leads(const zc_view_change *self) {
    return own_rank(self) >= 0 && leader_of(self) == own_rank(self);
}

static zc_presence own_presence(const zc_view_change *self) {
    return !self->is_ready ? ZC_COMING : self->wants_to_leave ? ZC_LEAVING : ZC_READY;
}

static void send_word(const zc_view_change *self, const zc_member *to, zc_view_word word, bool with_view) {
    zc_view_message message = {
        self->credentials, word,         self->phase, own_presence(self), self->was_suspended, self->failure,
        self->first_rank,  self->cohort, leads(self), self->view->epoch,  self->view->id,      self->self};
    snprintf(message.sentence, sizeof message.sentence, "%s", self->sentence);
    self->post->send(self->post, to, &message, with_view ? self->view : NULL);
}

/* A member that the leader does not hear from may have another view, with another leader. */
static void call_on_a_quiet_member(zc_view_change *self) {
    for (int tries = 0; tries < self->view->size; tries++) {
        int rank = self->called_on = (self->called_on + 1) % self->view->size;
        const standing *its = &self->standings[rank];
        if (its->silence > DOUBT_S && !is_lost(its)) {
            send_word(self, &self->view->members[rank], ZC_REPORT, true);
            return;
        }
    }
}

static void report(zc_view_change *self, bool with_view) {
    int leader = leader_of(self);
    self->since_report = 0;
    if (leader < 0 || self->phase == ZC_RUNNING || is_over(self))
        return;
    if (leads(self))
        call_on_a_quiet_member(self);
    else
        send_word(self, &self->view->members[leader], ZC_REPORT, with_view);
}

void zc_view_change_fail(zc_view_change *self, zc_status status, const char *format, ...) {
    char sentence[sizeof self->sentence];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    memcpy(self->sentence, sentence, sizeof sentence);
    self->failure = status;
    self->phase = ZC_FAILED;
}

static void fail_all(zc_view_change *self, zc_status status) {
    zc_view_change_fail(self, status, "%s", zc_last_error());
    for (int rank = 0; rank < self->view->size; rank++)
        if (self->view->members[rank].id && rank != own_rank(self))
            send_word(self, &self->view->members[rank], ZC_REFUSAL, false);
}

/* It takes `view` over, which is NULL if memory has run out. */
static bool adopt(zc_view_change *self, zc_view *view) {
    standing *standings = view ? calloc((size_t)view->size, sizeof *standings) : NULL;
    if (!standings) {
        free(view);
        zc_view_change_fail(self, ZC_ERR_MEMORY, "out of memory for the list of ranks");
        return false;
    }
    free(self->view);
    free(self->standings);
    self->view = view;
    self->standings = standings;
    self->waited = 0;
    self->has_asked_again = false;
    return true;
}

zc_status zc_view_change_start(zc_view_change *self, zc_view *view) {
    if (!adopt(self, view))
        return ZC_FAIL(self->failure, "%s", self->sentence);
    self->phase = ZC_CHANGING;
    if (own_rank(self) >= 0)
        zc_view_change_run(self);
    return ZC_OK;
}

void zc_view_change_free(zc_view_change *self) {
    free(self->view);
    free(self->standings);
    free(self->applicants);
}

static int count_vacancies(const zc_view *view) {
    int count = 0;
    for (int rank = 0; rank < view->size; rank++)
        count += !view->members[rank].id;
    return count;
}

static void forget_applicant(zc_view_change *self, int index) {
    self->applicant_count--;
    memmove(self->applicants + index, self->applicants + index + 1,
            (size_t)(self->applicant_count - index) * sizeof *self->applicants);
}

/* ---- The leader's choice ---- */

static zc_status check_quorum(const zc_view_change *self, zc_view *next) {
    const zc_view *view = self->view;
    int present = 0, awake = 0;
    next->silent = view->silent;
    next->ended = view->ended;
    for (int rank = 0; rank < view->size; rank++) {
        const standing *its = &self->standings[rank];
        if (!view->members[rank].id || view->members[rank].is_new)
            continue;
        next->silent += its->presence == ZC_SILENT;
        next->ended += its->presence == ZC_ENDED;
        present += !is_lost(its);
        awake += !is_lost(its) && !its->was_suspended;
    }
    if (present > next->silent + next->ended || (awake && awake >= next->silent + present - awake))
        return ZC_OK;
    if (!present)
        return ZC_FAIL(ZC_ERR_PEER, "all the ranks that had the job's state are lost");
    if (present < next->silent && !self->was_suspended)
        return ZC_FAIL(ZC_ERR_PEER, "%d of the job's %d ranks are silent and may be going on, so the others may not",
                       next->silent, present + next->silent);
    return ZC_FAIL(ZC_ERR_PEER, self->was_suspended
                                    ? SUSPENDED
                                    : "too many of the ranks that are left were suspended for as long as "
                                      "zerocast.timeout_s, so the job may have gone on without them");
}

static zc_status choose(const zc_view_change *self, bool all_stay, zc_view **next) {
    zc_presence *presences = calloc((size_t)self->view->size, sizeof *presences);
    if (!presences)
        return ZC_NO_MEMORY();
    for (int rank = 0; rank < self->view->size; rank++)
        presences[rank] = all_stay ? ZC_READY : self->standings[rank].presence;
    zc_status status =
        zc_view_choose(self->view, &self->rules, presences, self->applicants, self->applicant_count, next);
    free(presences);
    return status;
}

static void enter(zc_view_change *self, bool may_form) {
    self->phase = own_rank(self) < 0                         ? ZC_DISMISSED
                  : may_form && !count_vacancies(self->view) ? ZC_FORMING
                                                             : ZC_CHANGING;
    self->is_ready &= self->phase == ZC_CHANGING;
}

static void announce(zc_view_change *self, const zc_view *former, const standing *standings) {
    for (int rank = 0; rank < self->view->size; rank++)
        if (self->view->members[rank].id && rank != own_rank(self))
            send_word(self, &self->view->members[rank], ZC_ANSWER, true);
    for (int rank = 0; rank < former->size; rank++)
        if (former->members[rank].id && former->members[rank].id != self->self.id && !is_lost(&standings[rank]) &&
            zc_view_find(self->view, former->members[rank].id) < 0)
            send_word(self, &former->members[rank], ZC_DISMISSAL, true);
}

static void publish(zc_view_change *self, zc_view *next) {
    zc_view *former = self->view;
    standing *standings = self->standings;
    next->epoch = former->epoch + 1;
    next->tag = former->tag;
    next->id = self->post->draw_id(self->post);
    for (int i = self->applicant_count - 1; i >= 0; i--) {
        int rank = zc_view_find(next, self->applicants[i].member.id);
        if (rank < 0)
            continue;
        next->members[rank].since = next->epoch;
        forget_applicant(self, i);
    }
    self->view = NULL;
    self->standings = NULL;
    if (!adopt(self, next)) {
        self->view = former;
        self->standings = standings;
        return;
    }
    /* Also a leader that goes must tell the others to form their world. */
    self->phase = count_vacancies(next) ? ZC_CHANGING : ZC_FORMING;
    self->wants_growth = false;
    announce(self, former, standings);
    enter(self, true);
    free(former);
    free(standings);
}

/* A view that still waits for ranks is worth publishing only if somebody has gone or come. */
static bool is_news(const zc_view *view, const zc_view *next) {
    for (int rank = 0; count_vacancies(next) && rank < view->size; rank++)
        if (view->members[rank].id != next->members[rank].id)
            return true;
    return !count_vacancies(next);
}

/* An earlier leader may have woken before the other ranks gave it up, so that they never came to this one. */
static void ask_again(zc_view_change *self) {
    self->has_asked_again = true;
    for (int rank = 0; rank < self->view->size; rank++)
        if (self->standings[rank].presence == ZC_SILENT)
            self->standings[rank] = (standing){.is_suspect = true};
    report(self, false);
}

static void decide(zc_view_change *self) {
    if (self->phase != ZC_CHANGING || !leads(self))
        return;
    self->standings[own_rank(self)] = (standing){own_presence(self), .was_suspended = self->was_suspended};
    self->view->members[own_rank(self)].meeting_port = self->self.meeting_port;
    for (int rank = 0; rank < self->view->size; rank++)
        if (self->view->members[rank].id && self->standings[rank].presence < ZC_READY)
            return;
    zc_view *next = NULL;
    zc_status status = check_quorum(self, &(zc_view){0});
    if (status != ZC_OK && !self->has_asked_again) {
        ask_again(self);
        return;
    }
    status = status == ZC_OK ? choose(self, false, &next) : status;
    status = status == ZC_OK ? check_quorum(self, next) : status;
    if (status == ZC_OK && is_news(self->view, next)) {
        publish(self, next);
        return;
    }
    free(next);
    if (status == ZC_OK && self->waited > self->op_timeout_s)
        status = ZC_FAIL(ZC_ERR_TIMEOUT, "after %g s (zerocast.op_timeout_s), %d lost ranks have not been replaced",
                         self->op_timeout_s, count_vacancies(self->view));
    if (status != ZC_OK)
        fail_all(self, status);
}

/* Ranks that were started together join together, unless some are late. */
static void weigh_growth(zc_view_change *self) {
    bool is_complete = self->applicant_count > 0;
    for (const zc_applicant *its = self->applicants; its < self->applicants + self->applicant_count; its++) {
        int mates = 0;
        for (int i = 0; i < self->applicant_count; i++)
            mates += self->applicants[i].member.node == its->member.node;
        is_complete &= mates >= its->cohort || its->waited > self->timeout_s;
    }
    zc_view *next = NULL;
    self->wants_growth = is_complete && choose(self, true, &next) == ZC_OK && next->size > self->view->size;
    free(next);
}

/* ---- Its owner's calls ---- */

void zc_view_change_begin(zc_view_change *self, int silent_rank) {
    if (self->phase != ZC_RUNNING && self->phase != ZC_FORMING)
        return;
    const zc_member *members = self->view->members;
    self->phase = ZC_CHANGING;
    self->is_ready = false;
    self->waited = 0;
    for (int rank = 0; rank < self->view->size; rank++) {
        /* A silent rank on another node has probably gone with all of that node. */
        bool is_suspect = silent_rank >= 0 && silent_rank < self->view->size &&
                          (rank == silent_rank ||
                           (members[rank].node == members[silent_rank].node && members[rank].node != self->self.node));
        self->standings[rank] = (standing){.is_suspect = is_suspect};
    }
    report(self, false);
}

void zc_view_change_get_ready(zc_view_change *self) {
    zc_view_change_begin(self, -1);
    self->is_ready = true;
    report(self, false);
    decide(self);
}

void zc_view_change_run(zc_view_change *self) {
    if (self->phase != ZC_FORMING && self->run_epoch)
        return;
    self->phase = ZC_RUNNING;
    self->run_epoch = self->view->epoch;
    self->sentence[0] = '\0';
    self->self.is_new = self->view->silent = self->view->ended = 0;
    for (int rank = 0; rank < self->view->size; rank++) {
        self->view->members[rank].is_new = false;
        self->standings[rank] = (standing){0};
    }
}

/* ---- Messages ---- */

static const char *find_difference(const zc_credentials *ours, const zc_credentials *theirs) {
    return strncmp(ours->version, theirs->version, sizeof ours->version) != 0 ? "version of Zerocast"
           : theirs->secret && theirs->secret != ours->secret                 ? "ZEROCAST_JOB_KEY"
           : theirs->has_gpu != ours->has_gpu                                 ? "kind of device"
           : theirs->model != ours->model                                     ? "model or data"
           : theirs->config != ours->config                                   ? "config"
                                                                              : NULL;
}

static void refuse(const zc_view_change *self, const zc_member *applicant, const char *difference) {
    zc_view_message message = {self->credentials, ZC_REFUSAL, .status = ZC_ERR_INPUT, .sender = self->self};
    snprintf(message.sentence, sizeof message.sentence, "the job has refused this rank, which has another %s",
             difference);
    self->post->send(self->post, applicant, &message, NULL);
}

static void note_applicant(zc_view_change *self, const zc_view_message *message) {
    int index = 0;
    while (index < self->applicant_count && self->applicants[index].member.id != message->sender.id)
        index++;
    if (index == self->applicant_count) {
        zc_applicant *grown =
            index < ZC_MAX_VIEW ? realloc(self->applicants, ((size_t)index + 1) * sizeof *grown) : NULL;
        if (!grown)
            return;
        self->applicants = grown;
        self->applicants[self->applicant_count++] = (zc_applicant){0};
    }
    self->applicants[index] =
        (zc_applicant){message->sender, message->rank, message->cohort, .waited = self->applicants[index].waited};
}

static void hear_stranger(zc_view_change *self, const zc_view_message *message) {
    const char *difference = find_difference(&self->credentials, &message->credentials);
    if (message->sender.is_new && difference) {
        refuse(self, &message->sender, difference);
        return;
    }
    if (message->sender.is_new && message->presence == ZC_READY && leads(self) && message->rank >= 0 &&
        message->rank < self->rules.first_size)
        note_applicant(self, message);
    send_word(self, &message->sender, ZC_ANSWER, message->view_id != self->view->id);
}

static void take_sentence(zc_view_change *self, const zc_view_message *message) {
    snprintf(self->sentence, sizeof self->sentence, "%.*s", (int)sizeof message->sentence - 1, message->sentence);
}

static void hear_member(zc_view_change *self, const zc_view_message *message, const zc_view *view) {
    if (view && zc_view_is_later(view, self->view->epoch, self->view->id) && zc_view_find(view, self->self.id) >= 0) {
        zc_view_change_begin(self, -1);
        if (!adopt(self, zc_view_copy(view)))
            return;
    }
    /* Some ranks may have turned to the next leader already. If it answered the others, they would be split. */
    if (self->was_suspended && leads(self) && !message->was_suspended && !message->sender.is_new) {
        zc_view_change_fail(self, ZC_ERR_PEER, SUSPENDED);
        return;
    }
    int rank = zc_view_find(self->view, message->sender.id);
    bool is_level = message->view_id == self->view->id;
    if (is_level && message->phase == ZC_CHANGING && self->phase != ZC_CHANGING) {
        take_sentence(self, message);
        zc_view_change_begin(self, -1);
    }
    /* The sender has given this rank's leader up, so that one deserves little more patience. */
    if (is_level && message->is_leading && leader_of(self) != rank)
        self->standings[leader_of(self)].is_suspect = true;
    if (rank >= 0) {
        bool is_ready = is_level && message->phase == ZC_CHANGING &&
                        (message->presence == ZC_READY || message->presence == ZC_LEAVING);
        self->standings[rank] =
            (standing){is_ready ? (zc_presence)message->presence : ZC_COMING, .was_suspended = message->was_suspended};
        self->view->members[rank].meeting_port = message->sender.meeting_port;
    }
    send_word(self, &message->sender, ZC_ANSWER, zc_view_is_later(self->view, message->epoch, message->view_id));
}

/* From the view, its owner learns who else has gone. */
static void be_dismissed(zc_view_change *self, const zc_view *view) {
    if (!view || adopt(self, zc_view_copy(view)))
        self->phase = ZC_DISMISSED;
}

/* A view that this rank is not in. */
static void hear_of_others(zc_view_change *self, const zc_view *view) {
    if (self->self.is_new) {
        zc_view_change_begin(self, -1);
        adopt(self, zc_view_copy(view));
    } else if (view->epoch > self->run_epoch && self->wants_to_leave) {
        be_dismissed(self, view);
    } else if (view->epoch > self->run_epoch) {
        zc_view_change_fail(self, ZC_ERR_PEER, "the job has given this rank up for lost, and gone on without it");
    }
}

static void hear_leader(zc_view_change *self, const zc_view_message *message, const zc_view *view) {
    standing *its = &self->standings[leader_of(self)];
    *its = (standing){ZC_COMING};
    if (message->word == ZC_REFUSAL) {
        take_sentence(self, message);
        self->failure = message->status == ZC_ERR_INPUT || message->status == ZC_ERR_TIMEOUT
                            ? (zc_status)message->status
                            : ZC_ERR_PEER;
        self->phase = ZC_FAILED;
    } else if (message->word == ZC_DISMISSAL) {
        if (!self->self.is_new)
            be_dismissed(self, view);
    } else if (view && zc_view_find(view, self->self.id) < 0) {
        hear_of_others(self, view);
    } else if (view && zc_view_is_later(view, self->view->epoch, self->view->id)) {
        bool may_form = self->phase == ZC_CHANGING && self->is_ready && message->phase == ZC_FORMING;
        if (adopt(self, zc_view_copy(view)))
            enter(self, may_form);
        report(self, false);
    } else if (message->view_id != self->view->id) {
        if (!zc_view_is_later(self->view, message->epoch, message->view_id))
            return;
        if (self->since_report > 0)
            report(self, true);
    } else if (message->phase == ZC_CHANGING && self->phase == ZC_FORMING) {
        take_sentence(self, message);
        zc_view_change_begin(self, -1);
    } else if (own_rank(self) < 0 && !message->is_leading) {
        memset(self->standings, 0, (size_t)self->view->size * sizeof *self->standings);
    }
}

static void hear_quiet_member(zc_view_change *self, const zc_view_message *message, const zc_view *view) {
    int rank = zc_view_find(self->view, message->sender.id);
    if (view && zc_view_is_later(view, self->view->epoch, self->view->id) && zc_view_find(view, self->self.id) < 0)
        hear_of_others(self, view);
    else if (rank >= 0 && self->standings[rank].presence == ZC_UNHEARD)
        self->standings[rank] = (standing){ZC_COMING};
}

void zc_view_change_hear(zc_view_change *self, const zc_view_message *message, const zc_view *view) {
    int leader = leader_of(self);
    if (is_over(self))
        return;
    if (message->word == ZC_REPORT && own_rank(self) >= 0) {
        if (zc_view_find(self->view, message->sender.id) < 0)
            hear_stranger(self, message);
        else
            hear_member(self, message, view);
    } else if (message->word != ZC_REPORT && self->phase != ZC_RUNNING && leader >= 0 &&
               (message->sender.id == self->view->members[leader].id || !self->view->epoch)) {
        hear_leader(self, message, view);
    } else if (message->word == ZC_ANSWER && leads(self)) {
        hear_quiet_member(self, message, view);
    }
    decide(self);
}

/* ---- Time ---- */

/* A leader waits longer than the others, who may first have to give up on an earlier one. */
static double patience_with(const zc_view_change *self, const standing *its) {
    double brief = fmin(self->timeout_s, fmax(self->timeout_s / 10, DOUBT_S));
    return its->is_suspect ? brief : self->timeout_s + (leads(self) ? brief : 0);
}

/* True if it has just been lost. */
static bool watch(zc_view_change *self, int rank, double seconds) {
    standing *its = &self->standings[rank];
    if (!self->view->members[rank].id || rank == own_rank(self) || its->presence == ZC_ENDED)
        return false;
    bool was_lost = is_lost(its);
    its->silence += seconds;
    if ((its->presence == ZC_UNHEARD || its->silence > DOUBT_S) &&
        self->post->has_ended(self->post, &self->view->members[rank]))
        its->presence = ZC_ENDED;
    else if (its->silence > patience_with(self, its) ||
             (leads(self) && its->presence == ZC_COMING && self->waited > self->op_timeout_s))
        its->presence = ZC_SILENT;
    return is_lost(its) && !was_lost;
}

static void watch_applicants(zc_view_change *self, double seconds) {
    for (int i = self->applicant_count - 1; i >= 0; i--) {
        zc_applicant *its = &self->applicants[i];
        its->silence += seconds;
        its->waited += seconds;
        if (its->silence > self->timeout_s || zc_view_find(self->view, its->member.id) >= 0 ||
            (its->silence > DOUBT_S && self->post->has_ended(self->post, &its->member)))
            forget_applicant(self, i);
    }
}

static void note_loss(zc_view_change *self, int rank) {
    standing lost = self->standings[rank];
    if (self->phase != ZC_FORMING)
        return;
    snprintf(self->sentence, sizeof self->sentence, "rank %d (process %lld) was lost while the ranks met again", rank,
             (long long)self->view->members[rank].pid);
    zc_view_change_begin(self, -1);
    self->standings[rank] = lost;
}

void zc_view_change_tick(zc_view_change *self, double seconds) {
    if (is_over(self))
        return;
    watch_applicants(self, seconds);
    if (self->phase == ZC_RUNNING) {
        weigh_growth(self);
        return;
    }
    self->waited += seconds;
    self->since_report += seconds;
    for (int leader; !leads(self) && (leader = leader_of(self)) >= 0 && watch(self, leader, seconds); seconds = 0) {
        note_loss(self, leader);
        report(self, false);
    }
    for (int rank = 0, is_leader = leads(self); is_leader && rank < self->view->size; rank++)
        if (watch(self, rank, seconds))
            note_loss(self, rank);
    if (leader_of(self) < 0)
        zc_view_change_fail(self, ZC_ERR_PEER, ZC_NOBODY_ANSWERS);
    else if (self->since_report >= REPORT_PERIOD_S)
        report(self, false);
    decide(self);
}
