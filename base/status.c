#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/printable.h"

enum { LARGEST_STRUCT = 4096 };

static _Thread_local char last_error[ZC_ERROR_MAX];

const char *zc_version(void) {
    return ZC_VERSION;
}

const char *zc_last_error(void) {
    return last_error;
}

void zc_set_error(const char *format, ...) {
    char sentence[ZC_ERROR_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    zc_make_printable(sentence, strlen(sentence));
    memcpy(last_error, sentence, strlen(sentence) + 1);
}

static zc_status declared_size(const void *theirs, const char *name, size_t *size) {
    memcpy(size, theirs, sizeof *size);
    if (*size <= sizeof *size || *size > LARGEST_STRUCT)
        return ZC_FAIL(ZC_ERR_INPUT, "%s.size is %zu; set it to sizeof(%s)", name, *size, name);
    return ZC_OK;
}

zc_status zc_struct_read(void *ours, size_t our_size, const void *theirs, const char *name) {
    size_t size;
    ZC_TRY(declared_size(theirs, name, &size));
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return ZC_FAIL(ZC_ERR_INPUT, "%s sets a field that Zerocast %s lacks", name, ZC_VERSION);
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return ZC_OK;
}

zc_status zc_struct_write(void *theirs, const void *ours, size_t our_size, const char *name) {
    size_t size;
    ZC_TRY(declared_size(theirs, name, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    memcpy(theirs, &size, sizeof size);
    return ZC_OK;
}
