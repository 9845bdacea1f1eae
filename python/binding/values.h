/* C's values as Python's, for arguments and for members of structs.
 *
 *     a number or bool                     the same
 *     const char *                         bytes, or None
 *     zc_engine * and zc_engine **, etc.   a Handle, which is false while it is null
 *     double *, const char **              a Double or a Text, which has the result as its `value`
 *     a pointer to a struct                an instance of its class, or None
 *     an array of zc_whole_tensor          the bytes of its instances, joined
 *     any other pointer                    an address, or None; bytes if it is const, and a bytearray if not */
#pragma once

#include <Python.h> /* before any system header */

#include "python/binding/declarations.h"
#include "zerocast.h"

typedef struct handle_box {
    void *value;
} handle_box;

typedef struct double_box {
    double value;
} double_box;

typedef struct text_box {
    const char *value;
} text_box;

#define CLASSES(S) \
    S(Handle, handle_box, F(value)) S(Double, double_box, F(value)) S(Text, text_box, F(value)) STRUCTS(S)

#define NAME_KIND(class_name, type, members) KIND_##class_name,
/* The kind of a class is a pointer to its struct. */
typedef enum value_kind {
    CLASSES(NAME_KIND) CLASS_COUNT,
    KIND_BOOL,
    KIND_INT,
    KIND_UNSIGNED,
    KIND_INT64,
    KIND_UINT64,
    KIND_DOUBLE,
    KIND_TEXT,
    KIND_OPAQUE,
    KIND_INPUT,
    KIND_OUTPUT,
    KIND_INT64_ARRAY,
    KIND_POINTER_ARRAY
} value_kind;

/* clang-format off */
#define STRUCT_POINTERS(class_name, type, members) type *: KIND_##class_name, const type *: KIND_##class_name,
#define OPAQUE_POINTERS(type) type *: KIND_OPAQUE, const type *: KIND_OPAQUE, type **: KIND_Handle,

/* A type that these do not list fails to compile. */
#define ARGUMENT_KIND(value) _Generic((value), STRUCTS(STRUCT_POINTERS) \
    OPAQUE_POINTERS(zc_world) OPAQUE_POINTERS(zc_config) OPAQUE_POINTERS(zc_model) OPAQUE_POINTERS(zc_engine) \
    double *: KIND_Double, const char **: KIND_Text, \
    bool: KIND_BOOL, int: KIND_INT, unsigned: KIND_UNSIGNED, int64_t: KIND_INT64, uint64_t: KIND_UINT64, \
    double: KIND_DOUBLE, const char *: KIND_TEXT, \
    const void *: KIND_INPUT, const float *: KIND_INPUT, const double *: KIND_INPUT, const int *: KIND_INPUT, \
    const int64_t *: KIND_INPUT, const size_t *: KIND_INPUT, \
    void *: KIND_OUTPUT, float *: KIND_OUTPUT, int *: KIND_OUTPUT, char *: KIND_OUTPUT)
#define MEMBER_KIND(member) _Generic(&(member), \
    bool *: KIND_BOOL, int *: KIND_INT, unsigned *: KIND_UNSIGNED, int64_t *: KIND_INT64, uint64_t *: KIND_UINT64, \
    double *: KIND_DOUBLE, const char **: KIND_TEXT, void **: KIND_OUTPUT, float **: KIND_OUTPUT, \
    const void **: KIND_INPUT, const float **: KIND_INPUT, const zc_attachment **: KIND_INPUT, \
    int64_t (*)[ZC_MAX_DIMS]: KIND_INT64_ARRAY, float *(*)[ZC_MAX_STATES]: KIND_POINTER_ARRAY)
/* clang-format on */

/* False with an exception. A pointer that it stores lasts as long as `object`. */
bool from_python(PyObject *object, value_kind kind, void *value);
PyObject *to_python(value_kind kind, const void *value);
#define TAKE(object, variable) from_python(object, ARGUMENT_KIND(variable), &(variable))

bool add_classes(PyObject *module);
/* The struct within an instance of that class, or NULL with an exception. */
void *struct_in(PyObject *object, value_kind kind);
PyObject *copy_of_struct(value_kind kind, const void *source);
