/* Several jobs on one folder: a checkpoint that was reported saved loads, until its owner prunes or replaces it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/engine.h"
#include "tests/support/suite.h"
#include "tests/support/toy.h"

#define SAVE(engine, ...) zc_save_checkpoint(engine, &(zc_save_options){sizeof(zc_save_options), __VA_ARGS__})
#define LOAD(engine, ...) zc_load_checkpoint(engine, &(zc_load_options){sizeof(zc_load_options), __VA_ARGS__}, &path)
#define KEEPS_ONE "zerocast.checkpoint.keep: 1"

static _Thread_local const char *path;

static zc_status step_and_save(const test_rank *me, zc_engine *engine, const char *folder, const char *tag) {
    toy_backward(&(toy_run){0}, me, engine, 0, me->rank);
    OK(zc_step(engine, NULL, NULL));
    return SAVE(engine, folder, tag);
}

static bool has(const test_rank *me, const char *tag) {
    OK(zc_barrier(me->world));
    bool exists = access(zc_path_join("shared", tag).text, F_OK) == 0;
    OK(zc_barrier(me->world));
    return exists;
}

static void start_from_a_base(test_rank *me) {
    zc_engine *base = toy_engine(me, "{}");
    OK(step_and_save(me, base, "shared", NULL));
    OK(step_and_save(me, base, "shared", NULL));
    for (int way = 0; way < 2; way++) {
        zc_engine *tuned = toy_engine(me, KEEPS_ONE);
        OK(LOAD(tuned, "shared", "global_step1", .without_optimizer = way == 0, .without_counters = way == 1));
        FAILS(step_and_save(me, tuned, "shared", NULL), ZC_ERR_INPUT, "another run's");
        OK(step_and_save(me, tuned, "shared", way ? "second" : "first"));
        EXPECT(has(me, "global_step1") && has(me, "global_step2"));
    }
    zc_engine *resumed = toy_engine(me, KEEPS_ONE);
    OK(LOAD(resumed, "shared", "global_step1"));
    OK(step_and_save(me, resumed, "shared", NULL));
    OK(SAVE(resumed, "shared", "global_step9"));
    OK(step_and_save(me, resumed, "shared", NULL));
    EXPECT(!has(me, "global_step1") && !has(me, "global_step2") && has(me, "global_step9") && has(me, "first"));
    FAILS(step_and_save(me, base, "shared", NULL), ZC_ERR_INPUT, "was saved by another job of this run");
}

TEST(only_a_true_resume_replaces_or_prunes_and_only_automatic_tags_go) {
    run_job(2, start_from_a_base, NULL);
}

static void name_two_folders(test_rank *me) {
    FAILS(SAVE(toy_engine(me, "{}"), me->rank ? "other" : "one"), ZC_ERR_INPUT, "have named different folders");
}

TEST(ranks_that_name_different_folders_are_refused) {
    run_job(2, name_two_folders, NULL);
}

static zc_io *(*real_reap)(zc_disk *disk);

static zc_io *reap_as_on_large_pages(zc_disk *disk) {
    zc_io *io = real_reap(disk);
    if (io && fcntl(io->fd, F_GETFL) & O_DIRECT && (io->offset | io->bytes) % (1 << 16))
        io->result = -EINVAL;
    return io;
}

static zc_status open_with_large_pages(const zc_disk_options *options, zc_disk **disk) {
    ZC_TRY(zc_disk_open(options, disk));
    real_reap = (*disk)->reap;
    (*disk)->reap = reap_as_on_large_pages;
    return ZC_OK;
}

static void save_and_load(test_rank *me) {
    me->world->open_disk = open_with_large_pages;
    zc_engine *engine = toy_engine(me, "{}");
    OK(step_and_save(me, engine, "paged", NULL));
    OK(LOAD(engine, "paged"));
    EXPECT(path);
}

TEST(a_file_system_may_refuse_direct_writes_of_less_than_its_page) {
    run_job(1, save_and_load, NULL);
}

SUITE(T(only_a_true_resume_replaces_or_prunes_and_only_automatic_tags_go),
      T(ranks_that_name_different_folders_are_refused), T(a_file_system_may_refuse_direct_writes_of_less_than_its_page))
