#include "tests/support/bad_disk.h"

#include <errno.h>

#include "plan/plan.h"

struct sabotage saboteur;
static zc_io *(*real_reap)(zc_disk *disk);

static zc_io *reap_badly(zc_disk *disk) {
    zc_io *io = real_reap(disk);
    bool spared =
        !io || (saboteur.kind == IS_CORRUPT && io->writes) || (saboteur.kind == IS_SHORT && io->bytes == ZC_SECTOR);
    if (spared || (saboteur.kind != IS_SHORT && saboteur.countdown-- != 0))
        return io;
    saboteur.struck = true;
    if (saboteur.kind == IS_SHORT && !io->writes)
        memset(io->memory + ZC_SECTOR, 0xff, io->bytes - ZC_SECTOR);
    if (saboteur.kind == IS_CORRUPT)
        io->memory[0] ^= 1;
    else
        io->result = saboteur.kind == FAILS_OUTRIGHT ? -EIO : saboteur.kind == IS_SHORT ? ZC_SECTOR + 100 : 0;
    return io;
}

zc_status open_bad_disk(const zc_disk_options *options, zc_disk **disk) {
    ZC_TRY(zc_disk_open(options, disk));
    real_reap = (*disk)->reap;
    (*disk)->reap = reap_badly;
    return ZC_OK;
}
