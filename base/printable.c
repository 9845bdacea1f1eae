#include "base/printable.h"

#include <stdbool.h>
#include <utf8proc.h>

size_t zc_utf8_length(const char *bytes, size_t available) {
    utf8proc_int32_t codepoint;
    utf8proc_ssize_t length =
        utf8proc_iterate((const utf8proc_uint8_t *)bytes, (utf8proc_ssize_t)available, &codepoint);
    return length > 0 ? (size_t)length : 0;
}

void zc_make_printable(char *bytes, size_t length) {
    for (size_t i = 0; i < length;) {
        unsigned char first = (unsigned char)bytes[i];
        size_t sequence = zc_utf8_length(bytes + i, length - i);
        bool control = (first < 0x20 && first != '\n' && first != '\t') || first == 0x7f ||
                       (sequence == 2 && first == 0xc2 && (unsigned char)bytes[i + 1] < 0xa0);
        if (control || !sequence)
            bytes[i++] = '?';
        else
            i += sequence;
    }
}
