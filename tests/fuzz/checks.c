#include "tests/fuzz/checks.h"

#include <stdio.h>
#include <string.h>

#include "conf/config.h"
#include "storage/checkpoint/manifest.h"
#include "transport/message.h"

bool message_decoder_holds(const char *frame, size_t size) {
    zc_message message, again;
    if (!zc_message_decode(frame, size, FUZZ_KEY, false, &message))
        return true;
    char encoded[ZC_MAX_MESSAGE];
    size_t length = zc_message_encode(&message, FUZZ_KEY, encoded);
    return zc_message_decode(encoded, length, FUZZ_KEY, false, &again) && again.type == message.type &&
           again.to == message.to && memcmp(again.words, message.words, sizeof again.words) == 0 &&
           again.size == message.size && memcmp(again.bytes, message.bytes, again.size) == 0;
}

static zc_status resolve_to_json(const char *bytes, size_t size, zc_text *json) {
    zc_config config = {.name = (char *)"fuzz"};
    zc_resolved *resolved;
    ZC_TRY(zc_value_parse(config.name, bytes, size, &config.root));
    zc_status status = zc_config_resolve(&config, (zc_job){.ranks = 2}, &resolved);
    if (status == ZC_OK) {
        zc_resolved_append_json(resolved, 0, json);

        zc_resolved_destroy(&resolved);
    }
    zc_value_free(config.root);
    return status;
}

bool config_reader_holds(const char *bytes, size_t size) {
    zc_text first = {0}, second = {0};
    zc_status status = resolve_to_json(bytes, size, &first);
    if (status != ZC_OK)
        return status == ZC_ERR_INPUT && strncmp(zc_last_error(), "fuzz", strlen("fuzz")) == 0;
    bool holds = resolve_to_json(first.data, first.length, &second) == ZC_OK && strcmp(first.data, second.data) == 0;
    if (!holds)
        fprintf(stderr, "%s\nbecame\n%s\n", first.data, second.data ? second.data : zc_last_error());
    zc_text_free(&first);
    zc_text_free(&second);
    return holds;
}

bool manifest_reader_holds(const char *bytes, size_t size) {
    zc_text sealed = {0}, encoded = {0};
    zc_manifest first, second = {0};
    zc_text_append(&sealed, bytes, size);
    zc_manifest_seal(sealed.data, size);
    zc_status status = zc_manifest_decode("fuzz", zc_text_string(&sealed), size, &first);
    bool holds = status == ZC_OK ? zc_manifest_encode(&first, &encoded) == ZC_OK &&
                                       zc_manifest_decode("again", encoded.data, encoded.length, &second) == ZC_OK &&
                                       second.tensor_count == first.tensor_count && second.samples == first.samples
                                 : strncmp(zc_last_error(), "fuzz", strlen("fuzz")) == 0;
    zc_manifest_free(&first);
    zc_manifest_free(&second);
    zc_text_free(&sealed);
    zc_text_free(&encoded);
    return holds;
}

bool safetensors_reader_holds(const char *bytes, size_t size) {
    zc_safetensors file;
    zc_status status = zc_safetensors_parse("fuzz", bytes, size, FUZZ_DATA_BYTES, &file);
    bool holds = status == ZC_OK || strncmp(zc_last_error(), "fuzz", strlen("fuzz")) == 0;
    for (const zc_stored *entry = file.entries; status == ZC_OK && entry < file.entries + file.count; entry++)
        holds &= entry->at <= FUZZ_DATA_BYTES && entry->bytes <= FUZZ_DATA_BYTES - entry->at &&
                 zc_safetensors_find(&file, entry->name) == entry;
    zc_safetensors_close(&file);
    return holds;
}
