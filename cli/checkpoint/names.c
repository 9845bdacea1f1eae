#include "cli/checkpoint/names.h"

#include <stdio.h>

#define COMPILED "_orig_mod."

zc_entry_name zc_name_join(const char *prefix, const char *name) {
    zc_entry_name whole;
    snprintf(whole.text, sizeof whole.text, "%s%s", prefix, name);
    return whole;
}

const char *zc_name_after(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : NULL;
}

zc_entry_name zc_name_uncompiled(const char *name) {
    zc_entry_name plain = {0};
    for (size_t length = 0; *name && length + 1 < sizeof plain.text;) {
        if ((!length || plain.text[length - 1] == '.') && zc_name_after(name, COMPILED))
            name += strlen(COMPILED);
        else
            plain.text[length++] = *name++;
    }
    return plain;
}

bool zc_name_is_hidden(const char *name) {
    return strstr(name, "_checkpoint_wrapped_module.") != NULL;
}

const char *zc_names_find_adapter(json_t *state) {
    const char *name;
    json_t *source;
    json_object_foreach(state, name, source) {
        if (strstr(name, ".lora_") || strstr(name, ".base_layer.") || strstr(name, "prompt_encoder.default."))
            return name;
    }
    return NULL;
}

/* What follows the first level of `name`, if that is one of `levels`. */
static const char *below(const char *name, const char *const *levels) {
    for (; *levels; levels++) {
        const char *rest = zc_name_after(name, *levels);
        if (rest && *rest == '.')
            return rest + 1;
    }
    return NULL;
}

/* A body that is named after its model type is rare in a wrapper, so more heads are trusted beside it. */
const char *zc_names_find_stranger(json_t *state, const char *model_type) {
    static const char *const decoder_heads[] = {"lm_head", "score", NULL};
    static const char *const other_heads[] = {"embed_out", "cls", "classifier", "pre_classifier", "qa_outputs", NULL};
    const char *const bodies[] = {"model", "transformer", model_type, NULL};
    const char *name = NULL, *in_body = NULL, *other_head = NULL;
    bool has_head = false, is_typed = true;
    json_t *source;
    json_object_foreach(state, name, source) {
        zc_entry_name plain = zc_name_uncompiled(name);
        const char *inner = below(plain.text, bodies);
        if (inner && !below(inner, bodies) && !below(inner, decoder_heads)) {
            in_body = name;
            is_typed = is_typed && below(plain.text, bodies + 2);
        } else if (below(plain.text, decoder_heads)) {
            has_head = true;
        } else if (below(plain.text, other_heads)) {
            has_head = true;
            other_head = name;
        } else {
            return name;
        }
    }
    if (!has_head || !in_body)
        return json_object_iter_key(json_object_iter(state));
    return is_typed ? NULL : other_head;
}
