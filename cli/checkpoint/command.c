/* `zerocast checkpoint`: says what a checkpoint holds, checks all of it, or exports its weights. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "cli/checkpoint/export.h"
#include "cli/cli.h"
#include "storage/checkpoint/claims.h"
#include "storage/checkpoint/folder.h"

#define WITHOUT_FROZEN "--exclude-frozen-parameters"

static const char usage[] = "usage: zerocast checkpoint info FOLDER\n"
                            "       zerocast checkpoint verify FOLDER\n"
                            "       zerocast checkpoint export FOLDER DESTINATION\n\n"
                            "FOLDER is one checkpoint, or a folder of them, in which info and export take the latest.\n"
                            "DESTINATION is a folder for from_pretrained, or a .safetensors file for load_state_dict.\n"
                            "With " WITHOUT_FROZEN " at the end, a file gets no frozen tensors.\n\n"
                            "example: zerocast checkpoint export run my-gpt2\n";

typedef struct request {
    const char *folder;
    bool without_frozen;
    zc_found *found; /* none if the folder is itself a checkpoint */
    size_t count;
    zc_checkpoint checkpoint;
    zc_text out;
} request;

static zc_status look_around(request *r) {
    if (access(zc_path_join(r->folder, ZC_MANIFEST).text, F_OK) == 0)
        return ZC_OK;
    ZC_TRY(zc_folder_list(r->folder, &r->found, &r->count));
    return r->count ? ZC_OK
                    : ZC_FAIL(ZC_ERR_INPUT,
                              "there is no checkpoint in %s: neither it nor a subfolder has a " ZC_MANIFEST, r->folder);
}

static zc_status open_tag(request *r, const char *tag) {
    zc_checkpoint_close(&r->checkpoint);
    return zc_checkpoint_open(tag ? zc_path_join(r->folder, tag).text : r->folder, &r->checkpoint);
}

static zc_status open_latest(request *r) {
    zc_tag tag;
    if (!r->count)
        return open_tag(r, NULL);
    ZC_TRY(zc_folder_read_latest(r->folder, &tag));
    return open_tag(r, tag.text[0] ? tag.text : r->found[0].tag.text);
}

static zc_status describe(request *r) {
    ZC_TRY(open_latest(r));
    const zc_manifest *m = &r->checkpoint.manifest;
    unsigned long long parameters = 0, frozen = 0;
    for (const zc_listed_tensor *tensor = m->tensors; tensor < m->tensors + m->tensor_count; tensor++) {
        parameters += tensor->count;
        frozen += tensor->frozen ? tensor->count : 0;
    }
    char when[64] = "?";
    struct tm utc;
    if (gmtime_r(&(time_t){m->saved_at_ms / 1000}, &utc))
        strftime(when, sizeof when, "%F %T UTC", &utc);
    zc_text_printf(&r->out, "%s\n  saved       %s, by %lld rank%s, in format %lld\n", r->checkpoint.folder.text, when,
                   (long long)m->file_count, m->file_count > 1 ? "s" : "",
                   json_integer_value(json_object_get(m->root, "version")));
    zc_text_printf(&r->out, "  step        %lld, with %lld skipped, after %lld samples\n", (long long)m->steps,
                   (long long)m->skipped_steps, (long long)m->samples);
    zc_text_printf(&r->out, "  parameters  %llu, with %llu frozen, in %zu tensors\n", parameters, frozen,
                   m->tensor_count);
    zc_text_printf(&r->out, "  optimizer   %.40s, with %d values per weight\n", m->optimizer, (int)m->states);
    if (m->has_scaler)
        zc_text_printf(&r->out, "  loss scale  %g\n", m->scaler.scale);
    for (const zc_found *found = r->found; r->count > 1 && found < r->found + r->count; found++) {
        zc_text_printf(&r->out, "%s  %s: ", found == r->found ? "All in this folder, newest first:\n" : "",
                       found->tag.text);
        zc_text_printf(&r->out, found->readable ? "step %lld\n" : "its manifest cannot be read\n",
                       (long long)found->steps);
    }
    return ZC_OK;
}

static zc_status check_tensor(zc_checkpoint *checkpoint, const zc_listed_tensor *tensor) {
    for (int slot = ZC_WEIGHTS_SLOT; !tensor->tied_to && !tensor->left_out && slot < tensor->states; slot++)
        ZC_TRY(zc_checkpoint_find_slices(checkpoint, tensor, slot));
    return ZC_OK;
}

static zc_status verify_tag(request *r, const char *tag) {
    zc_checkpoint *checkpoint = &r->checkpoint;
    ZC_TRY(open_tag(r, tag));
    for (int64_t file = 0; file < checkpoint->manifest.file_count; file++) {
        const zc_safetensors *contents;
        ZC_TRY(zc_checkpoint_contents(checkpoint, file, &contents));
        ZC_TRY(zc_checkpoint_read_bytes(checkpoint, file, 0, checkpoint->files[file].payload, NULL));
    }
    for (size_t i = 0; i < checkpoint->manifest.tensor_count; i++)
        ZC_TRY(check_tensor(checkpoint, &checkpoint->manifest.tensors[i]));
    zc_text_printf(&r->out, "%s is whole: %s checked\n", checkpoint->folder.text,
                   zc_bytes_label(checkpoint->bytes_read).text);
    return ZC_OK;
}

static zc_status verify(request *r) {
    size_t bad = 0;
    if (!r->count)
        return verify_tag(r, NULL);
    for (size_t i = 0; i < r->count; i++) {
        if (verify_tag(r, r->found[i].tag.text) != ZC_OK) {
            zc_log("%s", zc_last_error());
            bad++;
        }
    }
    return bad ? ZC_FAIL(ZC_ERR_CHECKPOINT, "%zu of %zu checkpoints are not whole", bad, r->count) : open_latest(r);
}

static void show_unfinished_in(request *r, const char *path) {
    zc_manifest manifest = {0};
    bool is_known =
        access(zc_path_join(path, ZC_MANIFEST).text, F_OK) != 0 || zc_manifest_load(path, &manifest) == ZC_OK;
    zc_shard_count left = zc_count_shards(path, (zc_claim){manifest.run, manifest.id});
    zc_manifest_free(&manifest);
    if (is_known && left.files)
        zc_text_printf(&r->out, "%s has %zu file%s (%s) of a save that has not finished\n", path, left.files,
                       left.files > 1 ? "s" : "", zc_bytes_label(left.bytes).text);
}

static void show_unfinished(request *r) {
    DIR *listing = opendir(r->folder);
    show_unfinished_in(r, r->folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (entry->d_name[0] != '.')
            show_unfinished_in(r, zc_path_join(r->folder, entry->d_name).text);
    if (listing)
        closedir(listing);
}

static zc_status run(request *r, char **argv) {
    if (strcmp(argv[1], "verify") == 0)
        show_unfinished(r);
    ZC_TRY(look_around(r));
    if (strcmp(argv[1], "export") != 0)
        return strcmp(argv[1], "info") == 0 ? describe(r) : verify(r);
    ZC_TRY(open_latest(r));
    signal(SIGXFSZ, SIG_IGN);
    return zc_export(&r->checkpoint, &(zc_export_request){argv[3], r->without_frozen});
}

int zc_command_checkpoint(int argc, char **argv) {
    bool asked = strcmp(argv[argc - 1], "--help") == 0 || strcmp(argv[argc - 1], "-h") == 0;
    bool without_frozen = argc == 5 && strcmp(argv[4], WITHOUT_FROZEN) == 0;
    bool sound = argc == 3 ? strcmp(argv[1], "info") == 0 || strcmp(argv[1], "verify") == 0
                           : argc == 4 + without_frozen && strcmp(argv[1], "export") == 0 && *argv[3] &&
                                 strcmp(argv[3], WITHOUT_FROZEN) != 0;
    if (asked || !sound) {
        fputs(usage, asked ? stdout : stderr);
        return asked ? 0 : ZC_EXIT_BAD_INPUT;
    }
    request r = {argv[2], without_frozen, .checkpoint.fd = -1};
    zc_status status = run(&r, argv);
    zc_make_printable(r.out.data, r.out.length);
    fputs(zc_text_string(&r.out), stdout);
    zc_text_free(&r.out);
    zc_checkpoint_close(&r.checkpoint);
    free(r.found);
    return status == ZC_OK ? 0 : zc_exit_for_bad_input();
}
