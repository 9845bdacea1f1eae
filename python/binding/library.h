/* The runtime's functions. They are looked up, since tests load other builds of the library. */
#pragma once

#include "python/binding/values.h"

#define POINT_AT(name, ...) __typeof__(zc_##name) *name;
typedef struct library_functions {
    CALLS(POINT_AT) VOID_CALLS(POINT_AT) INNER_CALLS(POINT_AT)
} library_functions;

extern library_functions library;

/* Any call may wait, be it for a thread of the runtime's that is calling into Python. */
#define WITHOUT_GIL(statement)                       \
    do {                                             \
        PyThreadState *thread = PyEval_SaveThread(); \
        statement;                                   \
        PyEval_RestoreThread(thread);                \
    } while (0)

#define FUNCTION(name) PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)

/* False with an exception. */
bool has_arguments(Py_ssize_t count, Py_ssize_t expected);
/* None, or NULL with the exception for this failure. */
PyObject *result_of(zc_status status);

FUNCTION(load_library);

/* In callbacks.c. */
FUNCTION(world_join);
FUNCTION(model_set_optimizer);
FUNCTION(model_set_layers);
FUNCTION(model_set_tensor_optimizer);
