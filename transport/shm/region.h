/* Shared memory without a name: a memfd that one process makes and the others open through /proc.
 * It vanishes with its last user, however they die, and the size of /dev/shm does not limit it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct zc_region_ticket {
    int64_t pid, fd, inode;
} zc_region_ticket;

/* These return an errno, or 0. The maker keeps the ticket open until all have mapped it. */
int zc_region_make(size_t bytes, zc_region_ticket *ticket);
int zc_region_map(const zc_region_ticket *ticket, size_t bytes, void **memory);
void zc_region_close_ticket(zc_region_ticket *ticket);
/* Backs a part with pages now, so that a shortage is an error here and not a signal later. */
int zc_region_populate(void *part, size_t bytes);
void zc_region_unmap(void *memory, size_t bytes);
