/* What goes into this rank's file of a checkpoint, and what the manifest says of all ranks' files. */
#pragma once

#include "engine/engine.h"

zc_status zc_lay_out_file(const zc_engine *engine, const zc_save_options *options, const char *name, zc_save_job *job);
zc_status zc_write_manifest(const zc_engine *engine, bool without_frozen, zc_commit *commit);
/* Optimizers of one family keep the same state. */
const char *zc_optimizer_family(const zc_engine *engine);
