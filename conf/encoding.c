/* The ways in which editors and shells save a file. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conf/value.h"

enum { BYTE_ORDER_MARK = 0xfeff, HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, LAST_CODEPOINT = 0x10ffff };

typedef struct encoding {
    size_t width;
    bool big_endian;
} encoding;

static uint32_t unit_at(const unsigned char *bytes, encoding form) {
    uint32_t unit = 0;
    for (size_t i = 0; i < form.width; i++)
        unit |= (uint32_t)bytes[i] << 8 * (form.big_endian ? form.width - 1 - i : i);
    return unit;
}

/* A config starts with a mark or with ASCII, which shows the width even without a mark. */
static encoding guess_encoding(const unsigned char *bytes, size_t size) {
    static const encoding wide_forms[] = {{4, false}, {4, true}, {2, false}, {2, true}};
    for (size_t i = 0; i < ZC_COUNT_OF(wide_forms); i++) {
        uint32_t first = size >= wide_forms[i].width ? unit_at(bytes, wide_forms[i]) : 0;
        if (first == BYTE_ORDER_MARK || (first > 0 && first < 0x80))
            return wide_forms[i];
    }
    return (encoding){1, false};
}

static bool widen(const unsigned char *bytes, size_t size, encoding form, zc_text *text) {
    size_t at = 0;
    for (; at + form.width <= size; at += form.width) {
        uint32_t code = unit_at(bytes + at, form);
        if (form.width == 2 && (code & ~0x3ffU) == HIGH_SURROGATE && at + 4 <= size) {
            at += 2;
            uint32_t low = unit_at(bytes + at, form) - LOW_SURROGATE;
            if (low > 0x3ff)
                return false;
            code = 0x10000 + ((code & 0x3ff) << 10) + low;
        }
        if (code > LAST_CODEPOINT || (code & ~0x7ffU) == HIGH_SURROGATE)
            return false;
        if (at || code != BYTE_ORDER_MARK)
            zc_text_append_codepoint(text, code);
    }
    return at == size;
}

zc_status zc_decode_text(const char *name, const char *bytes, size_t size, zc_text *text) {
    if (size > ZC_MAX_CONFIG_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is larger than %s, the limit for a config", name,
                       zc_bytes_label(ZC_MAX_CONFIG_BYTES).text);
    encoding form = guess_encoding((const unsigned char *)bytes, size);
    size_t mark = size >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    if (form.width == 1)
        zc_text_append(text, bytes + mark, size - mark);
    else if (!widen((const unsigned char *)bytes, size, form, text))
        return ZC_FAIL(ZC_ERR_INPUT, "%s starts as UTF-%zu, but is cut short or damaged", name, 8 * form.width);
    if (text->failed)
        return ZC_NO_MEMORY();
    if (strlen(zc_text_string(text)) != text->length)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is not text: it has a NUL byte", name);
    return ZC_OK;
}

zc_status zc_value_load(const char *path, zc_value **map) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot open %s: %s", path, strerror(errno));
    char *bytes = malloc(ZC_MAX_CONFIG_BYTES + 1);
    size_t size = bytes ? fread(bytes, 1, ZC_MAX_CONFIG_BYTES + 1, file) : 0;
    zc_status status = bytes ? ZC_OK : ZC_NO_MEMORY();
    if (ferror(file))
        status = ZC_FAIL(ZC_ERR_INPUT, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
    if (status == ZC_OK)
        status = zc_value_parse(path, bytes, size, map);
    free(bytes);
    return status;
}
