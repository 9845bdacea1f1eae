/* Opens an engine's disk and its swap files, and says once where it has to do with less. */
#pragma once

#include "engine/core.h"

/* Gives the swapper its disk, unless it has one. */
zc_status zc_disks_start(zc_core *core);
zc_status zc_disks_open_volume(const zc_core *core, const zc_folders *folders, uint64_t bytes, size_t pieces,
                               zc_volume *volume);
