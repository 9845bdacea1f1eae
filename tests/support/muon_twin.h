/* The plain twin of Muon's iteration: loops over doubles. */
#pragma once

#include "actors/optimizer/newton_schulz.h"

extern const zc_muon_settings usual_muon;

void orthogonalise_plainly(const zc_muon_settings *settings, zc_muon_shape shape, double *matrix);
/* Compares a device's with that, over shapes, methods and spectra. Returns the first case that is off, or NULL. */
const char *flaw_in_orthogonalisation(zc_device *device, zc_stream *stream);
