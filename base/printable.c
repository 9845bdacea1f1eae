#include "base/printable.h"

#include <stdbool.h>
#include <stdint.h>

size_t zc_utf8_length(const char *bytes, size_t available) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned char first = (unsigned char)bytes[0];
    if (first < 0x80)
        return 1;
    size_t length = 2 + (first >= 0xe0) + (first >= 0xf0);
    if (first < 0xc0 || first > 0xf4 || length > available)
        return 0;
    uint32_t codepoint = first & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        codepoint = codepoint << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = codepoint >= 0xd800 && codepoint < 0xe000;
    return codepoint < least[length] || codepoint > 0x10ffff || surrogate ? 0 : length;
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
