/* Streams a checkpoint's whole weights into standard safetensors files. */
#pragma once

#include "cli/checkpoint/contents.h"

/* Nothing that is there is overwritten. */
zc_status zc_export(zc_checkpoint *checkpoint, const zc_export_request *request);
