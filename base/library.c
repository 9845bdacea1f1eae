#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

zc_status zc_library_load(const char *soname, const zc_symbol *symbols, size_t count, void *table) {
    void *library = RTLD_DEFAULT;
    /* dlopen also finds a copy that another library has loaded privately, as PyTorch does. */
    if (!dlsym(library, symbols[0].name) && !(library = dlopen(soname, RTLD_NOW | RTLD_LOCAL)))
        return ZC_FAIL(ZC_ERR_INPUT, "cannot load %s; install it, or add its folder to LD_LIBRARY_PATH (%s)", soname,
                       dlerror());
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return ZC_FAIL(ZC_ERR_INPUT, "this %s is too old: it lacks %s", soname, symbols[i].name);
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return ZC_OK;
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
