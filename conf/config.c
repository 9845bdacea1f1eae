/* The config functions of zerocast.h. */
#include "conf/config.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { LONGEST_KEY = 256 };

/* Takes over `root`. */
static zc_status wrap(const char *name, zc_value *root, zc_config **out) {
    zc_config *config = calloc(1, sizeof *config);
    char *copy = strdup(name);
    if (!config || !copy) {
        free(config);
        free(copy);
        zc_value_free(root);
        return ZC_NO_MEMORY();
    }
    *config = (zc_config){.name = copy, .root = root};
    *out = config;
    return ZC_OK;
}

static zc_status parse_named(const char *name, const char *text, zc_config **config) {
    zc_value *root;
    ZC_TRY(zc_value_parse(name, text, strnlen(text, ZC_MAX_CONFIG_BYTES + 1), &root));
    return wrap(name, root, config);
}

zc_status zc_config_parse(const char *text, zc_config **config) {
    ZC_NEED(text);
    ZC_NEED(config);
    return parse_named("config", text, config);
}

static zc_status load_preset(const char *name, zc_config **config) {
    for (const zc_preset *preset = zc_presets; preset->name; preset++)
        if (strcmp(preset->name, name) == 0)
            return parse_named(name, preset->text, config);
    zc_set_error("there is no config file or preset named %.1000s; the presets are", name);
    for (const zc_preset *preset = zc_presets; preset->name; preset++)
        zc_set_error("%s %s%s", zc_last_error(), preset->name, preset[1].name ? "," : "");
    return ZC_ERR_INPUT;
}

zc_status zc_config_load(const char *path, zc_config **config) {
    ZC_NEED(path);
    ZC_NEED(config);
    struct stat file;
    /* A folder with a preset's name is likely a run's output. */
    if (!strchr(path, '/') && (stat(path, &file) != 0 || S_ISDIR(file.st_mode)))
        return load_preset(path, config);
    zc_value *root;
    ZC_TRY(zc_value_load(path, &root));
    return wrap(path, root, config);
}

static zc_status append_pair(zc_value **list, const char *key, const char *text) {
    ZC_NEED(key);
    ZC_NEED(text);
    if (!*key || strlen(key) > LONGEST_KEY)
        return ZC_FAIL(ZC_ERR_INPUT, "a config key has 1 to %d bytes", LONGEST_KEY);
    zc_value *value;
    ZC_TRY(zc_value_parse_one(key, text, &value));
    value->key = strdup(key);
    if (!value->key) {
        zc_value_free(value);
        return ZC_NO_MEMORY();
    }
    while (*list)
        list = &(*list)->next;
    *list = value;
    return ZC_OK;
}

zc_status zc_config_set(zc_config *config, const char *key, const char *value) {
    ZC_NEED(config);
    return append_pair(&config->overrides, key, value);
}

zc_status zc_config_suggest(zc_config *config, const char *key, const char *value) {
    ZC_NEED(config);
    return append_pair(&config->suggestions, key, value);
}

void zc_config_destroy(zc_config **handle) {
    if (!handle || !*handle)
        return;
    zc_config *config = *handle;
    zc_value_free(config->root);
    zc_value_free(config->overrides);
    zc_value_free(config->suggestions);
    free(config->name);
    free(config);
    *handle = NULL;
}

zc_status zc_config_describe(const zc_config *config, int ranks, char *json, size_t capacity) {
    ZC_NEED(config);
    ZC_NEED(json);
    if (ranks < 1)
        return ZC_FAIL(ZC_ERR_INPUT, "a job has 1 rank or more, not %d", ranks);
    zc_resolved *resolved;
    ZC_TRY(zc_config_resolve(config, (zc_job){.ranks = ranks}, &resolved));
    zc_text text = {0};
    zc_resolved_append_json(resolved, 0, &text);
    zc_resolved_destroy(&resolved);
    zc_status status = text.failed ? ZC_NO_MEMORY() : ZC_OK;
    if (text.length >= capacity)
        status = ZC_FAIL(ZC_ERR_INPUT, "the resolved config needs %zu bytes, not %zu", text.length + 1, capacity);
    if (status == ZC_OK)
        memcpy(json, text.data, text.length + 1);
    zc_text_free(&text);
    return status;
}
