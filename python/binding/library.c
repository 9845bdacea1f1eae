#include "python/binding/library.h"

#include <dlfcn.h>

library_functions library;
static PyObject *raise_failure;

bool has_arguments(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected)
        PyErr_Format(PyExc_TypeError, "this call takes %zd arguments, not %zd", expected, count);
    return count == expected;
}

PyObject *result_of(zc_status status) {
    return status == ZC_OK ? Py_NewRef(Py_None)
                           : PyObject_CallFunction(raise_failure, "iy", status, library.last_error());
}

/* load_library(path, raise_failure) comes before any other call. raise_failure gets a status and its sentence. */
FUNCTION(load_library) {
    const char *path;
    if (!has_arguments(count, 2) || !TAKE(arguments[0], path))
        return NULL;
    void *loaded = dlopen(path, RTLD_NOW | RTLD_LOCAL);
#define FIND(name, ...) &&(library.name = dlsym(loaded, "zc_" #name))
    if (!(loaded CALLS(FIND) VOID_CALLS(FIND) INNER_CALLS(FIND)))
        return PyErr_Format(PyExc_ImportError, "%s", dlerror());
    raise_failure = Py_NewRef(arguments[1]);
    return result_of(ZC_OK);
}
