/* Several jobs on one folder: a checkpoint that was reported saved loads, until its owner prunes or replaces it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/machine.h"
#include "engine/engine.h"
#include "storage/checkpoint/claims.h"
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

static void make_shard(const char *folder, zc_claim claim) {
    assert_ok(zc_file_append(zc_path_join(folder, zc_shard_file_name(claim.run, claim.id, 0).text).text, "", 0));
}

TEST(a_shard_that_is_made_after_its_claim_was_revoked_is_removed) {
    zc_claim loser = {1, 3}, winner = {1, 5};
    assert_ok(zc_claim_make("raced", loser));
    zc_claims_revoke_others("raced", winner);
    zc_tidy("raced");
    assert_false(zc_claim_exists("raced", NULL));
    make_shard("raced", loser);
    zc_claims_revoke_abandoned("raced", &(zc_owner){.run = 1, .resumed_at_ms = INT64_MAX});
    zc_tidy("raced");
    assert_int_not_equal(access("raced", F_OK), 0);
}

TEST(tidying_leaves_the_flag_of_a_save_that_has_yet_to_commit) {
    zc_claim saver = {1, 3}, replaced = {1, 5};
    assert_ok(zc_claim_make("flagged", saver));
    zc_flag_for_tidying("flagged", saver);
    zc_tidy("flagged");
    /* As a commit does, this ends the claim and leaves the shard of an earlier save without a manifest. */
    make_shard("flagged", replaced);
    assert_int_equal(unlink(zc_claim_path("flagged", saver).text), 0);
    zc_tidy("flagged");
    assert_int_not_equal(access("flagged", F_OK), 0);
}

TEST(a_resume_spares_a_claim_that_is_made_just_after_it) {
    zc_owner resumed = {.run = 1, .resumed_at_ms = (int64_t)(1000 * zc_calendar_time())};
    assert_ok(zc_claim_make("resumed", (zc_claim){1, 3}));
    zc_claims_revoke_abandoned("resumed", &resumed);
    assert_true(zc_claim_exists("resumed", NULL));
}

TEST(shards_without_a_flag_stay) {
    assert_ok(zc_folder_make("copying"));
    make_shard("copying", (zc_claim){1, 3});
    zc_tidy("copying");
    assert_int_equal(zc_count_shards("copying", (zc_claim){0}).files, 1);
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
      T(ranks_that_name_different_folders_are_refused), T(a_shard_that_is_made_after_its_claim_was_revoked_is_removed),
      T(tidying_leaves_the_flag_of_a_save_that_has_yet_to_commit),
      T(a_resume_spares_a_claim_that_is_made_just_after_it), T(shards_without_a_flag_stay),
      T(a_file_system_may_refuse_direct_writes_of_less_than_its_page))
