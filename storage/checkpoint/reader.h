/* Reads any part of a checkpoint. It opens only the files that hold that part, and checks every block it touches. */
#pragma once

#include "cpu/kernels.h"
#include "plan/model.h"
#include "storage/checkpoint/manifest.h"
#include "storage/files.h"

enum { ZC_CHECKED_BLOCK = 1 << 20, ZC_WEIGHTS_SLOT = -1 };
#define ZC_CHECKSUMS "checksums"
#define ZC_HOST_PREFIX "host/"
#define ZC_BUFFER_PREFIX "buffer/"

typedef struct zc_entry_name {
    char text[ZC_MAX_NAME + 48];
} zc_entry_name;

/* `slot` is one of the optimizer's states, or ZC_WEIGHTS_SLOT. */
zc_entry_name zc_slice_name(const char *tensor, int slot, uint64_t first);
zc_entry_name zc_residual_name(const char *tensor);
/* Of an attachment that goes with the tensor of this number in the manifest. */
zc_entry_name zc_owned_name(size_t tensor, const char *attachment);
/* For a slice of `count` elements. Codes are stored as the bytes of their blocks. */
zc_stored zc_slice_entry(const char *name, zc_dtype dtype, uint64_t count);

typedef struct zc_shard_file {
    zc_safetensors contents;
    uint64_t *checksums, payload;
} zc_shard_file;

typedef struct zc_checkpoint {
    zc_path folder;
    zc_manifest manifest;
    zc_shard_file *files;
    const zc_kernels *kernels;
    /* One file is open at a time, and one block of it kept. */
    zc_path path;
    int fd;
    int64_t open_file, kept_block;
    char *block, *narrow;
    uint64_t bytes_read;
} zc_checkpoint;

/* `folder` has the manifest. The caller closes it, also on failure. */
zc_status zc_checkpoint_open(const char *folder, zc_checkpoint *checkpoint);
void zc_checkpoint_close(zc_checkpoint *checkpoint);

zc_status zc_checkpoint_contents(zc_checkpoint *checkpoint, int64_t file, const zc_safetensors **contents);
/* `at` counts from the start of the file's data. With a NULL `out`, a read only checks the data. */
zc_status zc_checkpoint_read_bytes(zc_checkpoint *checkpoint, int64_t file, uint64_t at, uint64_t bytes, void *out);
zc_status zc_checkpoint_read(zc_checkpoint *checkpoint, const zc_listed_tensor *tensor, int slot, uint64_t first,
                             uint64_t count, float *out);
/* Reads from slice number `part` of the tensor as `split` cuts it, however it was cut when it was saved. */
zc_status zc_checkpoint_read_part(zc_checkpoint *checkpoint, const zc_listed_tensor *tensor, int slot,
                                  const zc_slicing *split, int part, uint64_t first, uint64_t count, float *out);
/* Whether the files have all that the manifest lists of a tensor. It reads none of it. */
zc_status zc_checkpoint_find_slices(zc_checkpoint *checkpoint, const zc_listed_tensor *tensor, int slot);
