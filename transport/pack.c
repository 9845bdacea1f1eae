#include "transport/pack.h"

#include <math.h>
#include <msgpack.h>
#include <stdio.h>

enum { LONGEST_TEXT = 1024 };

static int append(void *out, const char *bytes, size_t size) {
    zc_text_append(out, bytes, size);
    return 0;
}

static void pack_string(msgpack_packer *packer, const char *text) {
    msgpack_pack_str(packer, strlen(text));
    msgpack_pack_str_body(packer, text, strlen(text));
}

static msgpack_packer *after_key(msgpack_packer *packer, zc_text *out, const char *key) {
    msgpack_packer_init(packer, out, append);
    if (key)
        pack_string(packer, key);
    return packer;
}

void zc_pack_map(zc_text *out, const char *key, size_t count) {
    msgpack_pack_map(after_key(&(msgpack_packer){0}, out, key), count);
}

void zc_pack_array(zc_text *out, const char *key, size_t count) {
    msgpack_pack_array(after_key(&(msgpack_packer){0}, out, key), count);
}

void zc_pack_count(zc_text *out, const char *key, uint64_t value) {
    msgpack_pack_uint64(after_key(&(msgpack_packer){0}, out, key), value);
}

void zc_pack_number(zc_text *out, const char *key, double value) {
    msgpack_packer packer;
    after_key(&packer, out, key);
    if (isfinite(value))
        msgpack_pack_double(&packer, value);
    else
        msgpack_pack_nil(&packer);
}

void zc_pack_text(zc_text *out, const char *key, const char *value) {
    char printable[LONGEST_TEXT];
    msgpack_packer packer;
    after_key(&packer, out, key);
    snprintf(printable, sizeof printable, "%s", value ? value : "");
    zc_make_printable(printable, strlen(printable));
    if (value)
        pack_string(&packer, printable);
    else
        msgpack_pack_nil(&packer);
}
