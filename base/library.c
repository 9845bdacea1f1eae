#include "base/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool find_in_chosen_folders(const char *const *sonames, char path[PATH_MAX]) {
    const char *folders = secure_getenv("ZEROCAST_LIBRARY_PATH");
    for (size_t length; folders && *folders; folders += length + (folders[length] == ':')) {
        length = strcspn(folders, ":");
        for (const char *const *name = sonames; length && *name; name++)
            if (snprintf(path, PATH_MAX, "%.*s/%s", (int)length, folders, *name) < PATH_MAX && access(path, F_OK) == 0)
                return true;
    }
    return false;
}

static void *open_first(const char *const *sonames, int flags) {
    void *library = NULL;
    for (; !library && *sonames; sonames++)
        library = dlopen(*sonames, RTLD_NOW | RTLD_LOCAL | flags);
    return library;
}

zc_status zc_library_open(const char *const *sonames, const char *symbol, void **library) {
    *library = RTLD_DEFAULT;
    /* RTLD_NOLOAD finds a copy that another library has loaded privately, as PyTorch does. */
    if (dlsym(RTLD_DEFAULT, symbol) || (*library = open_first(sonames, RTLD_NOLOAD)))
        return ZC_OK;
    char path[PATH_MAX];
    *library = open_first(find_in_chosen_folders(sonames, path) ? (const char *[]){path, NULL} : sonames, 0);
    return *library ? ZC_OK : ZC_FAIL(ZC_ERR_INPUT, "%s", dlerror());
}

const char *zc_library_bind(void *library, const zc_symbol *symbols, size_t count, void *table) {
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return symbols[i].name;
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return NULL;
}

const char *zc_library_path(void *library, const char *symbol) {
    Dl_info found;
    return dladdr(dlsym(library, symbol), &found) && found.dli_fname ? found.dli_fname : "an unknown file";
}

zc_status zc_library_load(const char *soname, const zc_symbol *symbols, size_t count, void *table) {
    void *library;
    if (zc_library_open((const char *[]){soname, NULL}, symbols[0].name, &library) != ZC_OK)
        return ZC_FAIL(ZC_ERR_INPUT, "cannot load %s; install it, or add its folder to LD_LIBRARY_PATH (%s)", soname,
                       zc_last_error());
    const char *missing = zc_library_bind(library, symbols, count, table);
    return missing ? ZC_FAIL(ZC_ERR_INPUT, "this %s is too old: it lacks %s", soname, missing) : ZC_OK;
}

void zc_signal_actions_save(zc_signal_actions *actions) {
    *actions = (zc_signal_actions){0};
    for (int number = 1; number < (int)ZC_COUNT_OF(actions->of); number++)
        sigaction(number, NULL, &actions->of[number]);
}

void zc_signal_actions_restore(const zc_signal_actions *actions) {
    struct sigaction now;
    for (int number = 1; number < (int)ZC_COUNT_OF(actions->of); number++)
        if (sigaction(number, NULL, &now) == 0 && now.sa_handler != actions->of[number].sa_handler)
            sigaction(number, &actions->of[number], NULL);
}
