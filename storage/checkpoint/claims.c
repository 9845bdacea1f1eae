#include "storage/checkpoint/claims.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/numbers.h"

#define CLAIM ".saving-"
#define REVOKED ".revoked-"
#define FLAG ".untidy-"
enum { IDLE_S = 3600, CLAIM_TRIES = 5, HALF = 32, HEX = 16 };

/* A file's time comes from a clock that moves in ticks, so a claim can seem older than a resume that came before it. */
enum { FILE_CLOCK_LAG_MS = 50 };

uint64_t zc_owner_next_id(const zc_owner *owner) {
    return (owner->last_id ? owner->last_id : zc_random()) >> HALF << HALF | zc_random() >> HALF | 1;
}

bool zc_owner_has(const zc_owner *owner, zc_claim save, int64_t saved_at_ms) {
    return (owner->last_id && save.id >> HALF == owner->last_id >> HALF) ||
           (save.run == owner->run && saved_at_ms <= owner->resumed_at_ms);
}

typedef struct listing {
    struct dirent **entries;
    int count; /* negative if the folder cannot be read */
} listing;

static listing list(const char *folder) {
    listing found = {0};
    found.count = scandir(folder, &found.entries, NULL, alphasort);
    return found;
}

static void free_listing(listing *found) {
    for (int i = 0; i < found->count; i++)
        free(found->entries[i]);
    free((void *)found->entries);
}

/* Processes with the same number here can see each other by their pids. 0 if it is unknown. */
static uint64_t pid_space(void) {
    char boot[64] = "";
    struct stat space;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool is_known = file && fgets(boot, sizeof boot, file) && stat("/proc/self/ns/pid", &space) == 0;
    if (file)
        fclose(file);
    uint64_t digest = is_known ? space.st_ino : 0;
    for (const char *letter = boot; is_known && *letter; letter++)
        digest = zc_mix(digest, (unsigned char)*letter);
    return digest;
}

typedef struct claimant {
    zc_claim claim;
    uint64_t pid_space, pid;
} claimant;

static claimant this_process(zc_claim claim) {
    return (claimant){claim, pid_space(), (uint64_t)getpid()};
}

/* The prefix is CLAIM or REVOKED. */
static zc_path path_of(const char *folder, const char *prefix, claimant who) {
    char name[NAME_MAX];
    snprintf(name, sizeof name, "%s%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64, prefix, who.claim.run, who.claim.id,
             who.pid_space, who.pid);
    return zc_path_join(folder, name);
}

zc_path zc_claim_path(const char *folder, zc_claim claim) {
    return path_of(folder, CLAIM, this_process(claim));
}

static bool starts_with(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static bool parse_claim(char *name, const char *prefix, claimant *found) {
    uint64_t *fields[] = {&found->claim.run, &found->claim.id, &found->pid_space, &found->pid};
    if (!starts_with(name, prefix))
        return false;
    char *at = name + strlen(prefix) - 1;
    for (size_t i = 0; i < ZC_COUNT_OF(fields); i++) {
        if (*at != '-')
            return false;
        *fields[i] = strtoull(at + 1, &at, HEX);
    }
    return !*at;
}

static bool parse_any_claim(char *name, claimant *found) {
    return parse_claim(name, CLAIM, found) || parse_claim(name, REVOKED, found);
}

/* Another job's tidying may remove the folder while it is still empty. */
zc_status zc_claim_make(const char *folder, zc_claim claim) {
    zc_status status = ZC_ERR_CHECKPOINT;
    for (int tries = 0; status != ZC_OK && tries < CLAIM_TRIES; tries++)
        if ((status = zc_folder_make(folder)) == ZC_OK)
            status = zc_file_append(zc_claim_path(folder, claim).text, "", 0);
    return status;
}

static bool has_claim(const listing *names, const uint64_t *id) {
    claimant found;
    for (int i = 0; i < names->count; i++)
        if (parse_claim(names->entries[i]->d_name, CLAIM, &found) && (!id || found.claim.id == *id))
            return true;
    return names->count < 0;
}

bool zc_claim_exists(const char *folder, const uint64_t *id) {
    listing names = list(folder);
    bool exist = has_claim(&names, id);
    free_listing(&names);
    return exist;
}

static zc_path flag_path(const char *folder, uint64_t id) {
    char name[NAME_MAX];
    snprintf(name, sizeof name, FLAG "%" PRIx64, id);
    return zc_path_join(folder, name);
}

bool zc_discard(const char *folder, const char *path) {
    return rename(path, flag_path(folder, zc_random()).text) == 0;
}

void zc_flag_for_tidying(const char *folder, zc_claim claim) {
    zc_file_append(flag_path(folder, claim.id).text, "", 0);
}

void zc_claim_give_up(const char *folder, zc_claim own) {
    if (!zc_discard(folder, zc_claim_path(folder, own).text))
        zc_discard(folder, path_of(folder, REVOKED, this_process(own)).text);
}

void zc_claims_revoke_others(const char *folder, zc_claim own) {
    listing names = list(folder);
    claimant found;
    for (int i = 0; i < names.count; i++)
        if (parse_claim(names.entries[i]->d_name, CLAIM, &found) && found.claim.id != own.id)
            rename(path_of(folder, CLAIM, found).text, path_of(folder, REVOKED, found).text);
    free_listing(&names);
}

static bool has_ended(const claimant *who) {
    int watch = who->pid_space && who->pid_space == pid_space() ? zc_process_watch((int64_t)who->pid) : -1;
    bool ended = watch >= 0 && poll(&(struct pollfd){.fd = watch, .events = POLLIN}, 1, 0) > 0;
    if (watch >= 0)
        close(watch);
    return ended;
}

/* Of the claim and its shards. */
static int64_t last_change_ms(const char *folder, const listing *names, uint64_t wanted) {
    int64_t last = 0;
    for (int i = 0; i < names->count; i++) {
        char *name = names->entries[i]->d_name;
        claimant found;
        struct stat facts;
        if ((parse_any_claim(name, &found) || zc_shard_file_parse(name, &found.claim.run, &found.claim.id)) &&
            found.claim.id == wanted && stat(zc_path_join(folder, name).text, &facts) == 0) {
            int64_t changed = facts.st_mtim.tv_sec * 1000 + facts.st_mtim.tv_nsec / 1000000;
            last = changed > last ? changed : last;
        }
    }
    return last;
}

void zc_claims_revoke_abandoned(const char *folder, const zc_owner *owner) {
    listing names = list(folder);
    claimant found;
    for (int i = 0; i < names.count; i++) {
        if (!parse_any_claim(names.entries[i]->d_name, &found))
            continue;
        int64_t changed_ms = last_change_ms(folder, &names, found.claim.id);
        if (has_ended(&found) || zc_owner_has(owner, found.claim, changed_ms + FILE_CLOCK_LAG_MS) ||
            zc_calendar_time() - (double)changed_ms / 1000 > IDLE_S)
            zc_discard(folder, zc_path_join(folder, names.entries[i]->d_name).text);
    }
    free_listing(&names);
}

/* False if there is a manifest that cannot be read. Without any, the id is 0. */
static bool read_committed_id(const char *folder, uint64_t *id) {
    zc_manifest manifest = {0};
    bool is_known = (access(zc_path_join(folder, ZC_MANIFEST).text, F_OK) != 0 && errno == ENOENT) ||
                    zc_manifest_load(folder, &manifest) == ZC_OK;
    *id = manifest.id;
    zc_manifest_free(&manifest);
    return is_known;
}

/* A save has its claim before its shards, and until its manifest. So they are looked for in that order. Only the flags
 * that stood before all that have been served. */
static void serve_flags(const char *folder, const listing *flags) {
    listing shards = list(folder);
    listing claims = list(folder);
    uint64_t committed, run, id;
    bool is_tidy = read_committed_id(folder, &committed) && zc_folder_sync(folder) == ZC_OK;
    for (int i = 0; is_tidy && i < shards.count; i++) {
        const char *name = shards.entries[i]->d_name;
        if (zc_shard_file_parse(name, &run, &id) && id != committed && !has_claim(&claims, &id))
            is_tidy = unlink(zc_path_join(folder, name).text) == 0 || errno == ENOENT;
    }
    for (int i = 0; is_tidy && i < flags->count; i++) {
        const char *name = flags->entries[i]->d_name;
        if (!starts_with(name, FLAG))
            continue;
        id = strtoull(name + strlen(FLAG), NULL, HEX);
        if (!has_claim(&claims, &id) && unlink(zc_path_join(folder, name).text) == 0)
            rmdir(folder);
    }
    free_listing(&shards);
    free_listing(&claims);
}

static int calls_for_tidying(const struct dirent *entry) {
    return starts_with(entry->d_name, FLAG) || starts_with(entry->d_name, REVOKED);
}

void zc_tidy(const char *folder) {
    listing flags = {0};
    flags.count = scandir(folder, &flags.entries, calls_for_tidying, NULL);
    if (flags.count > 0)
        serve_flags(folder, &flags);
    free_listing(&flags);
}

zc_shard_count zc_count_shards(const char *folder, zc_claim except) {
    listing names = list(folder);
    zc_shard_count count = {0};
    for (int i = 0; i < names.count; i++) {
        const char *name = names.entries[i]->d_name;
        struct stat facts;
        zc_claim save;
        if (!zc_shard_file_parse(name, &save.run, &save.id) || save.id == except.id ||
            stat(zc_path_join(folder, name).text, &facts) != 0)
            continue;
        count.files++;
        count.bytes += (uint64_t)facts.st_size;
        count.has_other_run |= save.run != except.run;
    }
    free_listing(&names);
    return count;
}
