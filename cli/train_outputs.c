#include "cli/train_outputs.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "plan/plan.h"
#include "storage/checkpoint/commit.h"

enum { LOCK_TRIES = 40, LOCK_PAUSE_US = 50000 };

static bool is_checkpoint(const char *folder) {
    zc_path manifest = zc_path_join(folder, ZC_MANIFEST);
    return access(manifest.text, F_OK) == 0 && zc_count_shards(folder, (zc_claim){0}).files;
}

/* It only refuses a second trainer early; each save protects itself, also where there are no locks. The processes of a
 * job that was just killed need a moment to go. */
static zc_status lock_folder(const char *folder) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || access(folder, W_OK) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot write to --out %s: %s", folder, strerror(errno));
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; tries++) {
        if (tries == LOCK_TRIES)
            return ZC_FAIL(ZC_ERR_INPUT, "another run is saving to %s", folder);
        usleep(LOCK_PAUSE_US);
    }
    return ZC_OK;
}

/* The one that a resume takes, unless it is damaged. */
static const zc_found *find_resumed(const char *out, const zc_found *found, size_t count) {
    zc_tag latest;
    const zc_found *resumed = NULL;
    zc_folder_read_latest(out, &latest);
    for (const zc_found *next = found; next < found + count; next++)
        if (next->readable && (!resumed || strcmp(next->tag.text, latest.text) == 0))
            resumed = next;
    return resumed;
}

/* A signal may call for a save after any step. */
static zc_status check_later_tags(const zc_training *training, const zc_found *found, size_t count) {
    const zc_found *resumed = find_resumed(training->out, found, count);
    for (const zc_found *other = found; resumed && other < found + count; other++)
        if (other->readable && other->run != resumed->run && other->steps > resumed->steps &&
            other->steps <= training->steps &&
            strcmp(other->tag.text, zc_automatic_tag((uint64_t)other->steps).text) == 0)
            return ZC_FAIL(ZC_ERR_INPUT,
                           "%s/%s is of another run than %s, and is in the way of this one's saves; move it, or set "
                           "zerocast.checkpoint.overwrite",
                           training->out, other->tag.text, resumed->tag.text);
    return ZC_OK;
}

static zc_status check_checkpoints(const zc_training *training, bool overwrites, bool restarts) {
    zc_found *found;
    size_t count;
    ZC_TRY(zc_folder_list(training->out, &found, &count));
    zc_status status = training->resumes && !overwrites ? check_later_tags(training, found, count) : ZC_OK;
    free(found);
    if (count && !training->resumes && restarts)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%s has checkpoints that a restart would resume from; add --resume, or choose another folder",
                       training->out);
    if (count && !training->resumes && !overwrites)
        return ZC_FAIL(
            ZC_ERR_INPUT,
            "%s has checkpoints already; add --resume, choose another folder, or set zerocast.checkpoint.overwrite",
            training->out);
    return status;
}

static zc_status check_room(const zc_training *training, const zc_settings *settings, int64_t ranks) {
    uint64_t bytes = 0, each = sizeof(float) * (1 + (uint64_t)zc_optimizer_states(&settings->optimizer));
    for (int i = 0; i < zc_shape_tensor_count(training->shape); i++) {
        zc_shape_tensor tensor = zc_shape_describe(training->shape, i);
        bytes += each * (uint64_t)(tensor.extents[0] * (tensor.dims > 1 ? tensor.extents[1] : 1));
    }
    struct statvfs drive;
    struct rlimit limit;
    zc_commit_remove_leftovers(&(zc_commit){.folder = training->out});
    if (statvfs(training->out, &drive) == 0 && drive.f_blocks && (uint64_t)drive.f_bavail * drive.f_frsize < bytes)
        return ZC_FAIL(ZC_ERR_INPUT, "--out %s has %s free, and one checkpoint takes %s", training->out,
                       zc_bytes_label((uint64_t)drive.f_bavail * drive.f_frsize).text, zc_bytes_label(bytes).text);
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes / (uint64_t)ranks)
        return ZC_FAIL(ZC_ERR_INPUT, "`ulimit -f` allows files of %s, and a checkpoint has files of %s",
                       zc_bytes_label(limit.rlim_cur).text, zc_bytes_label(bytes / (uint64_t)ranks).text);
    return ZC_OK;
}

zc_status zc_train_claim_folder(const zc_training *training, const zc_settings *settings, int64_t ranks,
                                bool restarts) {
    if (is_checkpoint(training->out))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "--out %s is one checkpoint, and not a folder of them; give the folder above it, whose file "
                       "\"" ZC_LATEST "\" names the tag to resume from",
                       training->out);
    ZC_TRY(zc_folder_make(training->out));
    ZC_TRY(lock_folder(training->out));
    ZC_TRY(check_checkpoints(training, settings->checkpoint.overwrites, restarts));
    return check_room(training, settings, ranks);
}

static bool same_file(const char *a, const char *b) {
    struct stat first, second;
    return b && stat(a, &first) == 0 && stat(b, &second) == 0 && !S_ISCHR(first.st_mode) &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static bool is_of_a_checkpoint(const char *log, const char *out) {
    zc_path real, copy;
    uint64_t run, id;
    if (!realpath(log, real.text))
        snprintf(real.text, sizeof real.text, "%s", log);
    copy = real;
    const char *name = basename(copy.text), *folder = dirname(real.text);
    return zc_shard_file_parse(name, &run, &id) || (strcmp(name, ZC_MANIFEST) == 0 && is_checkpoint(folder)) ||
           (strcmp(name, ZC_LATEST) == 0 && same_file(folder, out));
}

zc_status zc_train_check_log(const zc_training *training, const char *log, const char *config) {
    const zc_pretrained *model = training->pretrained;
    if (same_file(log, training->corpus->path) || same_file(log, config) ||
        (model &&
         (same_file(log, model->path.text) || same_file(log, zc_path_join(model->shape.name, "config.json").text))))
        return ZC_FAIL(ZC_ERR_INPUT, "--log-json would overwrite %s, which is an input of this run", log);
    if (is_of_a_checkpoint(log, training->out))
        return ZC_FAIL(ZC_ERR_INPUT, "--log-json would overwrite %s, which belongs to a checkpoint", log);
    return ZC_OK;
}
