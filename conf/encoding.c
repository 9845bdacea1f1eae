/* A config's bytes, as text. */
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "conf/value.h"

/* iconv follows the byte-order mark. */
static zc_status append_as_utf8(const char *name, const char *encoding, const char *bytes, size_t size, zc_text *text) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return ZC_FAIL(ZC_ERR_SYSTEM, "this system cannot convert %s; save %s as UTF-8", encoding, name);
    size_t room = 2 * size;
    char *start = malloc(room), *end = start;
    bool is_whole = start && iconv(converter, (char **)&bytes, &size, &end, &room) != (size_t)-1;
    if (is_whole)
        zc_text_append(text, start, (size_t)(end - start));
    zc_status status =
        !start      ? ZC_NO_MEMORY()
        : !is_whole ? ZC_FAIL(ZC_ERR_INPUT, "%s has NUL bytes as %s does, but is cut short or damaged", name, encoding)
                    : ZC_OK;
    iconv_close(converter);
    free(start);
    return status;
}

zc_status zc_decode_text(const char *name, const char *bytes, size_t size, zc_text *text) {
    if (size > ZC_MAX_CONFIG_BYTES)
        return ZC_FAIL(ZC_ERR_INPUT, "%s is larger than %s, the limit for a config", name,
                       zc_bytes_label(ZC_MAX_CONFIG_BYTES).text);
    size_t mark = size >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    /* An ASCII character has one NUL byte in UTF-16, and three in UTF-32. */
    if (memchr(bytes, 0, size))
        ZC_TRY(append_as_utf8(name, memmem(bytes, size, "\0\0\0", 3) ? "UTF-32" : "UTF-16", bytes, size, text));
    else
        zc_text_append(text, bytes + mark, size - mark);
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
