/* What the names in a PyTorch state dict tell about its model. `state` is a map with such names as keys. */
#pragma once

#include "storage/checkpoint/reader.h"

zc_entry_name zc_name_join(const char *prefix, const char *name);
/* NULL unless `name` starts with `prefix`. */
const char *zc_name_after(const char *name, const char *prefix);
/* Without the levels that torch.compile adds. */
zc_entry_name zc_name_uncompiled(const char *name);
/* Whether it has a checkpoint wrapper's level, which a state dict does not show. */
bool zc_name_is_hidden(const char *name);

/* A name of PEFT's, or NULL. */
const char *zc_names_find_adapter(json_t *state);
/* NULL only if the names are surely those of a bare Transformers model: one body and its heads. */
const char *zc_names_find_stranger(json_t *state, const char *model_type);
