#include "storage/checkpoint/reader.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NONE = -1 };

zc_entry_name zc_slice_name(const char *tensor, int slot, uint64_t first) {
    zc_entry_name name;
    if (slot == ZC_WEIGHTS_SLOT)
        snprintf(name.text, sizeof name.text, "weights/%s@%llu", tensor, (unsigned long long)first);
    else
        snprintf(name.text, sizeof name.text, "state%d/%s@%llu", slot, tensor, (unsigned long long)first);
    return name;
}

zc_entry_name zc_residual_name(const char *tensor) {
    zc_entry_name name;
    snprintf(name.text, sizeof name.text, "residual/%s", tensor);
    return name;
}

zc_entry_name zc_owned_name(size_t tensor, const char *attachment) {
    zc_entry_name name;
    snprintf(name.text, sizeof name.text, "owned/%zu/%s", tensor, attachment);
    return name;
}

zc_stored zc_slice_entry(const char *name, zc_dtype dtype, uint64_t count) {
    if (zc_dtype_is_coded(dtype))
        return (zc_stored){name, dtype == ZC_SIGNED_CODES ? "I8" : "U8", 1, {(int64_t)zc_bytes_of(dtype, count)}};
    return (zc_stored){name, zc_stored_dtype_name(dtype), 1, {(int64_t)count}};
}

zc_status zc_checkpoint_open(const char *folder, zc_checkpoint *c) {
    *c = (zc_checkpoint){.kernels = zc_kernels_best(), .fd = -1, .open_file = NONE};
    snprintf(c->folder.text, sizeof c->folder.text, "%s", folder);
    ZC_TRY(zc_manifest_load(folder, &c->manifest));
    c->files = calloc((size_t)c->manifest.file_count, sizeof *c->files);
    c->block = malloc(ZC_CHECKED_BLOCK);
    c->narrow = malloc(ZC_CHECKED_BLOCK);
    return c->files && c->block && c->narrow ? ZC_OK : ZC_NO_MEMORY();
}

static void forget(zc_shard_file *file) {
    zc_safetensors_close(&file->contents);
    free(file->checksums);
    file->checksums = NULL;
}

void zc_checkpoint_close(zc_checkpoint *c) {
    for (int64_t i = 0; c->files && i < c->manifest.file_count; i++)
        forget(&c->files[i]);
    if (c->fd >= 0)
        close(c->fd);
    zc_manifest_free(&c->manifest);
    free(c->files);
    free(c->block);
    free(c->narrow);
    *c = (zc_checkpoint){.fd = -1};
}

static zc_status read_index(const zc_checkpoint *c, const char *name, uint64_t size, zc_shard_file *file) {
    const char *path = c->path.text;
    ZC_TRY(zc_safetensors_read(c->fd, path, size, &file->contents));
    const zc_stored *table = zc_safetensors_find(&file->contents, ZC_CHECKSUMS);
    size_t blocks = table ? (table->at + ZC_CHECKED_BLOCK - 1) / ZC_CHECKED_BLOCK : 0;
    if (!table || table->bytes != (blocks + 1) * sizeof(uint64_t) ||
        table->at + table->bytes != file->contents.data_bytes)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: it lacks its checksums", path);
    file->payload = table->at;
    file->checksums = malloc(table->bytes);
    if (!file->checksums)
        return ZC_NO_MEMORY();
    ZC_TRY(zc_file_read(c->fd, path, file->contents.data_at + table->at, table->bytes, file->checksums));
    if (c->kernels->checksum(file->checksums, blocks * sizeof(uint64_t), file->contents.header_hash) !=
        file->checksums[blocks])
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has been altered: the checksum of its header does not hold", path);
    if (strcmp(zc_safetensors_metadata(&file->contents, "name"), name) != 0)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has been replaced by another checkpoint file", path);
    return ZC_OK;
}

static zc_status turn_to(zc_checkpoint *c, int64_t number) {
    if (c->open_file == number)
        return ZC_OK;
    if (c->fd >= 0)
        close(c->fd);
    zc_file_name name = zc_shard_file_name(c->manifest.run, c->manifest.id, number);
    c->path = zc_path_join(c->folder.text, name.text);
    c->open_file = c->kept_block = NONE;
    uint64_t size;
    ZC_TRY(zc_file_open(c->path.text, &c->fd, &size));
    zc_status status = c->files[number].checksums ? ZC_OK : read_index(c, name.text, size, &c->files[number]);
    if (status == ZC_OK)
        c->open_file = number;
    else
        forget(&c->files[number]);
    return status;
}

zc_status zc_checkpoint_contents(zc_checkpoint *c, int64_t file, const zc_safetensors **contents) {
    *contents = &c->files[file].contents;
    return turn_to(c, file);
}

static zc_status keep_block(zc_checkpoint *c, uint64_t number) {
    const zc_shard_file *file = &c->files[c->open_file];
    if (c->kept_block == (int64_t)number)
        return ZC_OK;
    uint64_t at = number * ZC_CHECKED_BLOCK, bytes = zc_min(ZC_CHECKED_BLOCK, file->payload - at);
    c->kept_block = NONE;
    ZC_TRY(zc_file_read(c->fd, c->path.text, file->contents.data_at + at, bytes, c->block));
    c->bytes_read += bytes;
    if (c->kernels->checksum(c->block, bytes, 0) != file->checksums[number])
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has been altered: the checksum of its block %llu does not hold",
                       c->path.text, (unsigned long long)number);
    c->kept_block = (int64_t)number;
    return ZC_OK;
}

zc_status zc_checkpoint_read_bytes(zc_checkpoint *c, int64_t file, uint64_t at, uint64_t bytes, void *out) {
    ZC_TRY(turn_to(c, file));
    for (uint64_t done = 0, count; done < bytes; done += count) {
        uint64_t within = (at + done) % ZC_CHECKED_BLOCK;
        count = zc_min(bytes - done, ZC_CHECKED_BLOCK - within);
        ZC_TRY(keep_block(c, (at + done) / ZC_CHECKED_BLOCK));
        if (out)
            memcpy((char *)out + done, c->block + within, count);
    }
    return ZC_OK;
}

typedef struct slice {
    int64_t file;
    uint64_t first, count;
} slice;

static slice slice_around(const zc_listed_tensor *tensor, int part, uint64_t element) {
    uint64_t first = 0;
    const zc_slice_run *run = tensor->runs;
    for (; element - first >= (uint64_t)(run->files * run->count); run++)
        first += (uint64_t)(run->files * run->count);
    uint64_t skipped = (element - first) / (uint64_t)run->count;
    return (slice){run->file + (int64_t)skipped * tensor->split.parts + part, first + skipped * (uint64_t)run->count,
                   (uint64_t)run->count};
}

static zc_status read_floats(zc_checkpoint *c, int64_t file, uint64_t at, zc_dtype dtype, uint64_t count, float *out) {
    size_t item = zc_dtype_size(dtype);
    if (dtype == ZC_F32 || !out)
        return zc_checkpoint_read_bytes(c, file, at, count * item, out);
    for (uint64_t done = 0, run; done < count; done += run) {
        run = zc_min(count - done, ZC_CHECKED_BLOCK / item);
        ZC_TRY(zc_checkpoint_read_bytes(c, file, at + done * item, run * item, c->narrow));
        for (uint64_t i = 0; i < run; i++)
            out[done + i] = zc_widen_pattern(((const uint16_t *)c->narrow)[i], dtype);
    }
    return ZC_OK;
}

/* `at` is the start of the slice, and the first `skip` elements are not wanted. */
static zc_status read_codes(zc_checkpoint *c, int64_t file, uint64_t at, zc_dtype dtype, uint64_t skip, uint64_t count,
                            float *out) {
    for (uint64_t done = 0, run; done < count; done += run) {
        uint64_t within = (skip + done) % ZC_BLOCK;
        zc_code_block block;
        run = zc_min(count - done, ZC_BLOCK - within);
        ZC_TRY(zc_checkpoint_read_bytes(c, file, at + zc_bytes_of(dtype, skip + done - within), sizeof block, &block));
        for (uint64_t i = 0; out && i < run; i++)
            out[done + i] = zc_code_value(block.codes[within + i], block.base, dtype == ZC_SIGNED_CODES);
    }
    return ZC_OK;
}

static bool has_codes(const zc_stored *entry, zc_dtype *dtype) {
    *dtype = strcmp(entry->dtype, "I8") == 0 ? ZC_SIGNED_CODES : ZC_POSITIVE_CODES;
    return *dtype == ZC_SIGNED_CODES || strcmp(entry->dtype, "U8") == 0;
}

static zc_status find_slice(zc_checkpoint *c, const zc_listed_tensor *tensor, int slot, slice part, uint64_t *at,
                            zc_dtype *dtype) {
    zc_entry_name name = zc_slice_name(tensor->name, slot, part.first);
    ZC_TRY(turn_to(c, part.file));
    const zc_stored *entry = zc_safetensors_find(&c->files[part.file].contents, name.text);
    if (!entry || !(zc_stored_is_float(entry, dtype) || (slot != ZC_WEIGHTS_SLOT && has_codes(entry, dtype))) ||
        entry->bytes != zc_bytes_of(*dtype, part.count))
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s is damaged: it lacks %s", c->path.text, name.text);
    *at = entry->at;
    return ZC_OK;
}

zc_status zc_checkpoint_find_slices(zc_checkpoint *c, const zc_listed_tensor *tensor, int slot) {
    uint64_t count = tensor->count / (uint64_t)tensor->split.parts;
    for (int part = 0; part < tensor->split.parts; part++)
        for (uint64_t first = 0, at; first < count; first += slice_around(tensor, part, first).count)
            ZC_TRY(find_slice(c, tensor, slot, slice_around(tensor, part, first), &at, &(zc_dtype){0}));
    return ZC_OK;
}

static zc_status read_run(zc_checkpoint *c, const zc_listed_tensor *tensor, int slot, zc_sliced_run stored,
                          float *out) {
    for (uint64_t done = 0, run; done < stored.count; done += run) {
        slice part = slice_around(tensor, stored.part, stored.local + done);
        uint64_t skip = stored.local + done - part.first, at;
        zc_dtype dtype;
        ZC_TRY(find_slice(c, tensor, slot, part, &at, &dtype));
        run = zc_min(stored.count - done, part.count - skip);
        float *next = out ? out + done : NULL;
        ZC_TRY(zc_dtype_is_coded(dtype) ? read_codes(c, part.file, at, dtype, skip, run, next)
                                        : read_floats(c, part.file, at + zc_bytes_of(dtype, skip), dtype, run, next));
    }
    return ZC_OK;
}

/* A stored part at a time. Row by row, the files would take turns, and each block be read once for each of its rows. */
zc_status zc_checkpoint_read_part(zc_checkpoint *c, const zc_listed_tensor *tensor, int slot, const zc_slicing *split,
                                  int part, uint64_t first, uint64_t count, float *out) {
    for (int stored_part = 0; stored_part < tensor->split.parts; stored_part++) {
        zc_sliced_run stored;
        for (uint64_t done = 0; done < count; done += stored.count) {
            zc_sliced_run wanted = zc_run_at_local(split, part, first + done);
            stored = zc_run_at_global(&tensor->split, wanted.global);
            stored.count = zc_min(zc_min(stored.count, wanted.count), count - done);
            if (stored.part == stored_part)
                ZC_TRY(read_run(c, tensor, slot, stored, out ? out + done : NULL));
        }
    }
    return ZC_OK;
}

zc_status zc_checkpoint_read(zc_checkpoint *c, const zc_listed_tensor *tensor, int slot, uint64_t first, uint64_t count,
                             float *out) {
    return zc_checkpoint_read_part(c, tensor, slot, &(zc_slicing){1}, 0, first, count, out);
}
