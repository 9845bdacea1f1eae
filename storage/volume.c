#include "storage/volume.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/stat.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"
#include "plan/plan.h"

enum { STRIPE_BYTES = 1 << 20 };

bool zc_file_go_direct(int fd) {
#ifdef STATX_DIOALIGN
    struct statx facts;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 && facts.stx_mask & STATX_DIOALIGN &&
        (!facts.stx_dio_offset_align || facts.stx_dio_offset_align > ZC_SECTOR || facts.stx_dio_mem_align > ZC_SECTOR))
        return false;
#endif
    return fcntl(fd, F_SETFL, O_DIRECT) == 0;
}

static int open_nameless(const char *folder) {
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, S_IRUSR | S_IWUSR);
    char *name;
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR) || asprintf(&name, "%s/zerocast-XXXXXX", folder) < 0)
        return fd;
    fd = mkostemp(name, O_CLOEXEC);
    if (fd >= 0)
        unlink(name);
    free(name);
    return fd;
}

/* Returns an errno, or 0. */
static int claim_space(int fd, uint64_t bytes, uint64_t *available) {
    struct statvfs drive;
    struct rlimit limit;
    *available = fstatvfs(fd, &drive) == 0 && drive.f_blocks ? (uint64_t)drive.f_bavail * drive.f_frsize : UINT64_MAX;
    /* Growing past this limit would end the process with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return EFBIG;
    if (bytes > *available)
        return ENOSPC;
    if (fallocate(fd, 0, 0, (off_t)bytes) == 0 || (errno == EOPNOTSUPP && ftruncate(fd, (off_t)bytes) == 0))
        return 0;
    return errno;
}

static zc_status add_file(zc_volume *volume, const char *folder, uint64_t bytes) {
    uint64_t available = 0;
    int fd = open_nameless(folder), error = fd < 0 ? errno : claim_space(fd, bytes, &available);
    zc_volume_file *file = &volume->files[volume->file_count];
    *file = (zc_volume_file){fd, NULL};
    volume->file_count += fd >= 0;
    if (error == ENOSPC && fd >= 0)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "the folder %s has %s free, and a rank needs %s there (%llu bytes) for a swap file", folder,
                       zc_bytes_label(available).text, zc_bytes_label(bytes).text, (unsigned long long)bytes);
    if (error)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot make a swap file of %s (%llu bytes) in the folder %s: %s",
                       zc_bytes_label(bytes).text, (unsigned long long)bytes, folder, strerror(error));
    /* The name under which /proc and lsof show it. */
    struct stat facts = {0};
    fstat(fd, &facts);
    if (asprintf(&file->name, "%s/#%llu", folder, (unsigned long long)facts.st_ino) < 0) {
        file->name = NULL;
        return ZC_NO_MEMORY();
    }
    if (!zc_file_go_direct(fd))
        volume->buffered = file->name;
    return ZC_OK;
}

zc_status zc_volume_open_scratch(const zc_folders *folders, uint64_t bytes, size_t pieces, zc_volume *volume) {
    size_t count = (size_t)folders->count;
    *volume = (zc_volume){.kernels = zc_kernels_best(),
                          .checksums = calloc(pieces * count + 1, sizeof(uint64_t)),
                          .written = calloc(pieces + 1, sizeof(bool))};
    if (!volume->checksums || !volume->written)
        return ZC_NO_MEMORY();
    uint64_t each = count > 1 ? zc_round_up(bytes, count * STRIPE_BYTES) / count : bytes;
    for (const char *folder = folders->names; volume->file_count < folders->count; folder += strlen(folder) + 1)
        ZC_TRY(add_file(volume, folder, each));
    return ZC_OK;
}

zc_status zc_volume_create(const char *path, uint64_t bytes, zc_volume *volume) {
    uint64_t available;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    *volume = (zc_volume){{{fd, fd < 0 ? NULL : strdup(path)}}, fd >= 0, .kernels = zc_kernels_best()};
    int error = fd < 0 ? errno : volume->files[0].name ? claim_space(fd, bytes, &available) : ENOMEM;
    if (!error) {
        zc_file_go_direct(fd);
        return ZC_OK;
    }
    if (fd >= 0)
        unlink(path);
    zc_volume_close(volume);
    return ZC_FAIL(ZC_ERR_CHECKPOINT, "cannot write %s (%llu bytes) to %s: %s", zc_bytes_label(bytes).text,
                   (unsigned long long)bytes, path, strerror(error));
}

void zc_volume_close(zc_volume *volume) {
    for (int i = 0; i < volume->file_count; i++) {
        close(volume->files[i].fd);
        free(volume->files[i].name);
    }
    free(volume->checksums);
    free(volume->written);
    *volume = (zc_volume){0};
}

zc_extent zc_volume_locate(const zc_volume *volume, uint64_t offset, size_t bytes) {
    uint64_t stripe = offset / STRIPE_BYTES, within = offset % STRIPE_BYTES, count = (uint64_t)volume->file_count;
    if (count == 1)
        return (zc_extent){0, offset, bytes};
    return (zc_extent){(int)(stripe % count), stripe / count * STRIPE_BYTES + within,
                       zc_min(bytes, STRIPE_BYTES - within)};
}

static void compute_checksums(const zc_volume *volume, const zc_piece *piece, uint64_t *checksums) {
    memset(checksums, 0, (size_t)volume->file_count * sizeof *checksums);
    for (size_t done = 0; done < piece->bytes;) {
        zc_extent extent = zc_volume_locate(volume, piece->offset + done, piece->bytes - done);
        checksums[extent.file] = volume->kernels->checksum(piece->memory + done, extent.bytes, checksums[extent.file]);
        done += extent.bytes;
    }
}

void zc_volume_seal(zc_volume *volume, const zc_piece *piece) {
    compute_checksums(volume, piece, volume->checksums + piece->number * (size_t)volume->file_count);
}

const char *zc_volume_find_damage(const zc_volume *volume, const zc_piece *piece) {
    uint64_t found[ZC_MAX_FOLDERS];
    compute_checksums(volume, piece, found);
    for (int i = 0; i < volume->file_count; i++)
        if (found[i] != volume->checksums[piece->number * (size_t)volume->file_count + (size_t)i])
            return volume->files[i].name;
    return NULL;
}
