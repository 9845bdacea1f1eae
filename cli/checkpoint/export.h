/* Streams a checkpoint's whole weights into one standard safetensors file. */
#pragma once

#include "storage/checkpoint/reader.h"

/* `destination` is a file that ends in .safetensors, or a folder. Nothing that is there is overwritten. */
zc_status zc_export(zc_checkpoint *checkpoint, const char *destination);
