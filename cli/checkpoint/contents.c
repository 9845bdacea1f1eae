#include "cli/checkpoint/contents.h"

#include <stdlib.h>
#include <unistd.h>

#include "cli/checkpoint/names.h"

#define SUFFIX ".safetensors"
#define MODEL_WEIGHTS "model" SUFFIX
#define ADAPTER_WEIGHTS "adapter_model" SUFFIX
#define ADAPTER_CONFIG "adapter_config.json"
#define AS_FILE "export to a file such as weights" SUFFIX ", for load_state_dict"

typedef struct choosing {
    zc_checkpoint *checkpoint;
    const zc_export_request *request;
    const zc_safetensors *first;
    json_t *note, *config; /* the caller's export.json, and the text of its config.json */
    json_t *state;         /* from the names of the model's state dict to their sources */
    json_t *files;
} choosing;

/* Takes `value` over. A path need not be UTF-8. */
static zc_status put(json_t *map, const char *key, json_t *value) {
    return json_object_set_new_nocheck(map, key, value) ? ZC_NO_MEMORY() : ZC_OK;
}

static const char *noted_text(const choosing *c, const char *key) {
    return json_string_value(json_object_get(c->note, key));
}

static zc_status note_is_damaged(const choosing *c, const char *where) {
    return ZC_FAIL(ZC_ERR_CHECKPOINT, "the export.json in %s does not fit the checkpoint, at %.200s; save it again",
                   c->checkpoint->folder.text, where);
}

/* Leaves `*text` NULL if the caller attached no such thing. */
static zc_status read_attachment(choosing *c, const char *name, json_t **text) {
    const zc_stored *entry = zc_safetensors_find(c->first, name);
    if (!entry)
        return ZC_OK;
    if (entry->bytes > ZC_MAX_MANIFEST_BYTES)
        return ZC_FAIL(ZC_ERR_CHECKPOINT, "%s has %s, which is too large to export", name,
                       zc_bytes_label(entry->bytes).text);
    char *bytes = malloc(entry->bytes + 1);
    zc_status status =
        bytes ? zc_checkpoint_read_bytes(c->checkpoint, 0, entry->at, entry->bytes, bytes) : ZC_NO_MEMORY();
    if (status == ZC_OK && !(*text = json_stringn_nocheck(bytes, strnlen(bytes, entry->bytes))))
        status = ZC_NO_MEMORY();
    free(bytes);
    return status;
}

static zc_status read_note(choosing *c) {
    json_t *text = NULL;
    ZC_TRY(read_attachment(c, ZC_HOST_PREFIX "export.json", &text));
    if (!text)
        return ZC_OK;
    c->note = json_loads(json_string_value(text), 0, NULL);
    json_decref(text);
    return json_is_object(c->note) ? ZC_OK : note_is_damaged(c, "its start");
}

static const zc_listed_tensor *tensor_of(const choosing *c, const json_t *source) {
    return json_is_string(source) ? zc_manifest_find(&c->checkpoint->manifest, json_string_value(source)) : NULL;
}

static zc_status add_tensor(choosing *c, const char *name, const zc_listed_tensor *tensor) {
    if (tensor && tensor->tied_to)
        tensor = zc_manifest_find(&c->checkpoint->manifest, tensor->tied_to);
    return tensor && !tensor->tied_to ? put(c->state, name, json_string(tensor->name)) : note_is_damaged(c, name);
}

/* For a caller that does not list its state dict. */
static zc_status add_all_tensors(choosing *c) {
    const zc_manifest *manifest = &c->checkpoint->manifest;
    const char *prefix = noted_text(c, "prefix"), *alias;
    json_t *original;
    for (const zc_listed_tensor *t = manifest->tensors; t < manifest->tensors + manifest->tensor_count; t++)
        if (!zc_name_is_hidden(t->name))
            ZC_TRY(add_tensor(c, zc_name_join(prefix && !t->tied_to ? prefix : "", t->name).text, t));
    json_object_foreach(json_object_get(c->note, "aliases"), alias, original) {
        if (tensor_of(c, original))
            ZC_TRY(add_tensor(c, alias, tensor_of(c, original)));
    }
    return ZC_OK;
}

static zc_status list_state(choosing *c) {
    json_t *listed = json_object_get(c->note, "tensors"), *source;
    const char *name;
    ZC_TRY(listed ? ZC_OK : add_all_tensors(c));
    json_object_foreach(listed, name, source) {
        ZC_TRY(add_tensor(c, name, tensor_of(c, source)));
    }
    for (size_t i = 0; i < c->first->count; i++)
        if ((name = zc_name_after(c->first->entries[i].name, ZC_BUFFER_PREFIX)))
            ZC_TRY(put(c->state, name, json_integer((json_int_t)i)));
    return ZC_OK;
}

static zc_status add_key(choosing *c, json_t *keys, const char *key, json_t *source) {
    const zc_listed_tensor *tensor = tensor_of(c, source);
    if (!source || json_object_get(keys, key))
        return note_is_damaged(c, key);
    if (tensor && tensor->left_out)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "%.200s is frozen and was left out of the checkpoint, so the export would not load whole; save "
                       "without exclude_frozen_parameters, or take only the trainable tensors: export to a file with "
                       "--exclude-frozen-parameters, or in Python pass exclude_frozen_parameters=True",
                       key);
    return put(keys, key, json_incref(source));
}

static zc_status add_weights_file(choosing *c, const char *path, json_t **keys) {
    return put(c->files, path, *keys = json_object());
}

static zc_status add_text_file(choosing *c, const char *folder, const char *name, json_t *text) {
    return text ? put(c->files, zc_path_join(folder, name).text, json_incref(text)) : ZC_OK;
}

/* Earlier releases attached any module's `config`, and the importer knows only names. */
static zc_status check_unlisted_model(choosing *c) {
    const char *name = zc_names_find_adapter(c->state), *fault = "belongs to an adapter, whose config it lacks";
    if (!name && c->config) {
        json_t *config = json_loads(json_string_value(c->config), JSON_DECODE_INT_AS_REAL, NULL);
        name = zc_names_find_stranger(c->state, json_string_value(json_object_get(config, "model_type")));
        fault = "may belong to a wrapper, which from_pretrained would not find";
        json_decref(config);
    }
    return name ? ZC_FAIL(ZC_ERR_INPUT,
                          "this checkpoint does not say what kind of model it holds, and %.200s %s; load it with "
                          "load_checkpoint and save it again, or " AS_FILE,
                          name, fault)
                : ZC_OK;
}

static zc_status check_loadable(choosing *c) {
    if (noted_text(c, "refusal"))
        return ZC_FAIL(ZC_ERR_INPUT, "%.2000s; or " AS_FILE, noted_text(c, "refusal"));
    return json_object_get(c->note, "aliases") && !json_object_get(c->note, "tensors") ? check_unlisted_model(c)
                                                                                       : ZC_OK;
}

static zc_status choose_model(choosing *c) {
    const char *folder = c->request->destination, *root = noted_text(c, "root"), *name;
    json_t *keys, *source, *generation = NULL;
    if (access(zc_path_join(folder, ADAPTER_CONFIG).text, F_OK) == 0)
        return ZC_FAIL(ZC_ERR_INPUT, "%s has an " ADAPTER_CONFIG ", which would be loaded too; export elsewhere",
                       folder);
    ZC_TRY(add_weights_file(c, zc_path_join(folder, MODEL_WEIGHTS).text, &keys));
    json_object_foreach(c->state, name, source) {
        const char *inner = zc_name_after(name, root ? root : "");
        ZC_TRY(inner ? add_key(c, keys, zc_name_uncompiled(inner).text, source) : note_is_damaged(c, name));
    }
    ZC_TRY(read_attachment(c, ZC_HOST_PREFIX "generation_config.json", &generation));
    zc_status status = add_text_file(c, folder, "generation_config.json", generation);
    json_decref(generation);
    return status == ZC_OK ? add_text_file(c, folder, "config.json", c->config) : status;
}

static bool is_any(const zc_listed_tensor *tensor) {
    (void)tensor;
    return true;
}

static bool is_stored(const zc_listed_tensor *tensor) {
    return !tensor->left_out;
}

static bool is_trained(const zc_listed_tensor *tensor) {
    return !tensor->frozen || tensor->updates;
}

/* `names` maps keys to names of the state dict. */
static zc_status add_keys(choosing *c, json_t *keys, json_t *names, bool (*is_wanted)(const zc_listed_tensor *)) {
    const char *key;
    json_t *name;
    json_object_foreach(names, key, name) {
        json_t *source = json_is_string(name) ? json_object_get(c->state, json_string_value(name)) : NULL;
        const zc_listed_tensor *tensor = tensor_of(c, source);
        if (!json_object_get(keys, key) && (!tensor || is_wanted(tensor)))
            ZC_TRY(add_key(c, keys, key, source));
    }
    return ZC_OK;
}

static zc_status choose_adapters(choosing *c, json_t *adapters) {
    const char *name;
    json_t *adapter, *keys;
    json_object_foreach(adapters, name, adapter) {
        json_t *config = json_object_get(adapter, "config");
        if (*name == '.' || strchr(name, '/') || !json_is_string(config))
            return note_is_damaged(c, name);
        zc_path subfolder = zc_path_join(c->request->destination, name);
        const char *folder = *name ? subfolder.text : c->request->destination;
        ZC_TRY(add_weights_file(c, zc_path_join(folder, ADAPTER_WEIGHTS).text, &keys));
        ZC_TRY(add_keys(c, keys, json_object_get(adapter, "keys"), is_any));
        ZC_TRY(add_keys(c, keys, json_object_get(adapter, "optional"), is_stored));
        ZC_TRY(add_keys(c, keys, json_object_get(c->note, "base"), is_trained));
        ZC_TRY(add_text_file(c, folder, ADAPTER_CONFIG, config));
    }
    return ZC_OK;
}

/* Transformers and PEFT pick up a file by its name, and start whatever they miss in it at random. */
static zc_status check_file_name(choosing *c) {
    const char *slash = strrchr(c->request->destination, '/'), *file = slash ? slash + 1 : c->request->destination;
    const char *root = noted_text(c, "root"), *name;
    bool is_for_model = strcmp(file, MODEL_WEIGHTS) == 0;
    if (!is_for_model && strcmp(file, ADAPTER_WEIGHTS) != 0)
        return ZC_OK;
    bool fits = is_for_model && !c->request->without_frozen && !(root && *root) &&
                !json_object_get(c->note, "adapters") && check_loadable(c) == ZC_OK;
    json_t *source;
    json_object_foreach(c->state, name, source) {
        fits = fits && strcmp(name, zc_name_uncompiled(name).text) == 0;
    }
    return fits ? ZC_OK
                : ZC_FAIL(ZC_ERR_INPUT,
                          "from_pretrained would read a file named %s, but not find all its tensors in this state "
                          "dict; export to a folder, or " AS_FILE,
                          file);
}

static zc_status choose_file(choosing *c) {
    const char *name;
    json_t *keys, *source;
    ZC_TRY(check_file_name(c));
    ZC_TRY(add_weights_file(c, c->request->destination, &keys));
    json_object_foreach(c->state, name, source) {
        const zc_listed_tensor *tensor = tensor_of(c, source);
        if (!(c->request->without_frozen && tensor && tensor->frozen))
            ZC_TRY(add_key(c, keys, name, source));
    }
    return ZC_OK;
}

static zc_status choose(choosing *c) {
    const char *suffix = strrchr(c->request->destination, '.');
    ZC_TRY(zc_checkpoint_contents(c->checkpoint, 0, &c->first));
    ZC_TRY(read_note(c));
    ZC_TRY(read_attachment(c, ZC_HOST_PREFIX "config.json", &c->config));
    ZC_TRY(list_state(c));
    if (suffix && strcmp(suffix, SUFFIX) == 0)
        return choose_file(c);
    if (c->request->without_frozen)
        return ZC_FAIL(ZC_ERR_INPUT, "a folder must load whole; drop --exclude-frozen-parameters, or " AS_FILE);
    ZC_TRY(check_loadable(c));
    json_t *adapters = json_object_get(c->note, "adapters");
    return json_object_size(adapters) ? choose_adapters(c, adapters) : choose_model(c);
}

zc_status zc_export_contents(zc_checkpoint *checkpoint, const zc_export_request *request, json_t **files) {
    choosing c = {checkpoint, request, .state = json_object(), .files = json_object()};
    zc_status status = c.state && c.files ? choose(&c) : ZC_NO_MEMORY();
    json_decref(c.note);
    json_decref(c.config);
    json_decref(c.state);
    *files = c.files;
    return status;
}
