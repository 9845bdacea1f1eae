/* Muon's work on one matrix: a few steps of a polynomial bring all its singular values close to one. */
#pragma once

#include "base/device.h"
#include "plan/muon.h"

/* Queues it, in place, on a matrix in bf16 that has room up to the end of a block. `workspace` has
 * zc_muon_workspace's bytes. The bits depend on the matrix, the settings and the kind of device alone. */
void zc_orthogonalise(zc_device *device, zc_stream *stream, const zc_muon_settings *settings, zc_muon_shape shape,
                      void *matrix, void *workspace);
