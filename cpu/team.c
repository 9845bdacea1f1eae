#include "cpu/team.h"

#include <stdlib.h>

#include "base/machine.h"
#include "base/numbers.h"

/* Less work than this is done sooner than a thread wakes. */
enum { ELEMENTS_PER_PART = 1 << 17 };

struct zc_team {
    pthread_mutex_t lock;
    pthread_cond_t work_posted, work_done;
    zc_team_task task; /* NULL while idle */
    void *context;
    size_t parts, next_part, finished_parts;
    bool stopping;
    size_t helper_count;
    pthread_t helpers[];
};

/* Called and left with the lock held. */
static void take_parts(zc_team *team) {
    while (team->next_part < team->parts) {
        size_t part = team->next_part++;
        pthread_mutex_unlock(&team->lock);
        team->task(team->context, part, team->parts);
        pthread_mutex_lock(&team->lock);
        if (++team->finished_parts == team->parts)
            pthread_cond_signal(&team->work_done);
    }
}

static void *help(void *context) {
    zc_team *team = context;
    pthread_mutex_lock(&team->lock);
    for (take_parts(team); !team->stopping; take_parts(team))
        pthread_cond_wait(&team->work_posted, &team->lock);
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

zc_status zc_team_new(int threads, zc_team **out) {
    zc_team *team = calloc(1, sizeof *team + (size_t)threads * sizeof(pthread_t));
    if (!team)
        return ZC_NO_MEMORY();
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->work_posted, NULL);
    pthread_cond_init(&team->work_done, NULL);
    for (; team->helper_count + 1 < (size_t)threads; team->helper_count++) {
        zc_status status = zc_thread_start(&team->helpers[team->helper_count], "zc-kernel", help, team);
        if (status != ZC_OK) {
            zc_team_destroy(&team);
            return status;
        }
    }
    *out = team;
    return ZC_OK;
}

void zc_team_destroy(zc_team **handle) {
    zc_team *team = *handle;
    if (!team)
        return;
    pthread_mutex_lock(&team->lock);
    team->stopping = true;
    pthread_cond_broadcast(&team->work_posted);
    pthread_mutex_unlock(&team->lock);
    for (size_t i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i], NULL);
    pthread_cond_destroy(&team->work_posted);
    pthread_cond_destroy(&team->work_done);
    pthread_mutex_destroy(&team->lock);
    free(team);
    *handle = NULL;
}

static bool run_shared(zc_team *team, size_t parts, zc_team_task task, void *context) {
    pthread_mutex_lock(&team->lock);
    bool idle = !team->task;
    if (idle) {
        team->task = task;
        team->context = context;
        team->parts = parts;
        team->next_part = team->finished_parts = 0;
        pthread_cond_broadcast(&team->work_posted);
        take_parts(team);
        while (team->finished_parts < parts)
            pthread_cond_wait(&team->work_done, &team->lock);
        team->task = NULL;
    }
    pthread_mutex_unlock(&team->lock);
    return idle;
}

void zc_team_run(zc_team *team, size_t elements, zc_team_task task, void *context) {
    size_t parts = zc_min(team->helper_count + 1, elements / ELEMENTS_PER_PART);
    if (parts < 2 || !run_shared(team, parts, task, context))
        task(context, 0, 1);
}
