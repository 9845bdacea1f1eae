/* libFuzzer's entry, built once for each check. */
#include <stdlib.h>

#include "tests/fuzz/checks.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!FUZZ_CHECK((const char *)data, size))
        abort();
    return 0;
}
