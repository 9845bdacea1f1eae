/* What must hold for any bytes at all. The fuzzers and the seeded property tests share these. */
#pragma once

#include "base/status.h"

enum { FUZZ_KEY = 42 };

/* A frame is refused, or is a message that encodes and decodes to itself. */
bool message_decoder_holds(const char *frame, size_t size);
/* A text is refused as bad input, or resolves to JSON that resolves to itself. */
bool config_reader_holds(const char *bytes, size_t size);
/* A manifest, given a true checksum, is refused or encodes to one that is accepted. */
bool manifest_reader_holds(const char *bytes, size_t size);
/* A safetensors header is refused, or its tensors lie within the data and can be found. */
bool safetensors_reader_holds(const char *bytes, size_t size);
enum { FUZZ_DATA_BYTES = 24 };
