#include "python/binding/values.h"

#include <string.h>

static bool in_range(long long number, long long least, long long most) {
    if (number == -1 && PyErr_Occurred())
        return false;
    if (number < least || number > most)
        PyErr_Format(PyExc_OverflowError, "%lld is not between %lld and %lld", number, least, most);
    return number >= least && number <= most;
}

static bool take_integer(PyObject *object, value_kind kind, void *value) {
    long long number = PyLong_AsLongLong(object);
    if (kind == KIND_INT) {
        *(int *)value = (int)number;
        return in_range(number, INT_MIN, INT_MAX);
    }
    if (kind == KIND_UNSIGNED) {
        *(unsigned *)value = (unsigned)number;
        return in_range(number, 0, UINT_MAX);
    }
    *(int64_t *)value = number;
    return in_range(number, INT64_MIN, INT64_MAX);
}

static bool take_uint64(PyObject *object, uint64_t *value) {
    PyObject *number = PyNumber_Index(object);
    *value = number ? PyLong_AsUnsignedLongLong(number) : UINT64_MAX;
    Py_XDECREF(number);
    return *value != UINT64_MAX || !PyErr_Occurred();
}

static bool take_shape(PyObject *object, int64_t *shape) {
    Py_ssize_t count = PySequence_Size(object);
    bool is_taken = in_range(count, 0, ZC_MAX_DIMS);
    memset(shape, 0, ZC_MAX_DIMS * sizeof *shape);
    for (Py_ssize_t i = 0; is_taken && i < count; i++) {
        PyObject *item = PySequence_GetItem(object, i);
        is_taken = item && take_integer(item, KIND_INT64, &shape[i]);
        Py_XDECREF(item);
    }
    return is_taken;
}

static void *pointer_in(PyObject *object, value_kind kind) {
    if (object == Py_None)
        return NULL;
    if (kind == KIND_WholeTensor && PyBytes_Check(object))
        return PyBytes_AsString(object);
    if (kind < CLASS_COUNT)
        return struct_in(object, kind);
    if (kind == KIND_OPAQUE) {
        const handle_box *handle = struct_in(object, KIND_Handle);
        return handle ? handle->value : NULL;
    }
    if (kind == KIND_TEXT || (kind == KIND_INPUT && PyBytes_Check(object)))
        return PyBytes_AsString(object);
    if (kind == KIND_OUTPUT && PyByteArray_CheckExact(object))
        return PyByteArray_AsString(object);
    return PyLong_AsVoidPtr(object);
}

bool from_python(PyObject *object, value_kind kind, void *value) {
    switch (kind) {
    case KIND_BOOL: {
        int truth = PyObject_IsTrue(object);
        *(bool *)value = truth > 0;
        return truth >= 0;
    }
    case KIND_INT:
    case KIND_UNSIGNED:
    case KIND_INT64:
        return take_integer(object, kind, value);
    case KIND_UINT64:
        return take_uint64(object, value);
    case KIND_DOUBLE:
        *(double *)value = PyFloat_AsDouble(object);
        return !PyErr_Occurred();
    case KIND_INT64_ARRAY:
        return take_shape(object, value);
    case KIND_POINTER_ARRAY:
        PyErr_SetString(PyExc_AttributeError, "only the runtime sets these addresses");
        return false;
    default: {
        void *pointer = pointer_in(object, kind);
        memcpy(value, &pointer, sizeof pointer);
        return pointer || !PyErr_Occurred();
    }
    }
}

static PyObject *scalar_to_python(value_kind kind, const void *value) {
    void *pointer;
    switch (kind) {
    case KIND_BOOL:
        return PyBool_FromLong(*(const bool *)value);
    case KIND_INT:
        return PyLong_FromLong(*(const int *)value);
    case KIND_UNSIGNED:
        return PyLong_FromUnsignedLong(*(const unsigned *)value);
    case KIND_INT64:
        return PyLong_FromLongLong(*(const int64_t *)value);
    case KIND_UINT64:
        return PyLong_FromUnsignedLongLong(*(const uint64_t *)value);
    case KIND_DOUBLE:
        return PyFloat_FromDouble(*(const double *)value);
    case KIND_TEXT:
        return Py_BuildValue("y", *(const char *const *)value);
    default:
        memcpy(&pointer, value, sizeof pointer);
        return PyLong_FromVoidPtr(pointer);
    }
}

static PyObject *tuple_of(value_kind kind, const char *values, size_t item_size, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *item = scalar_to_python(kind, values + (size_t)i * item_size);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *to_python(value_kind kind, const void *value) {
    if (kind == KIND_INT64_ARRAY)
        return tuple_of(KIND_INT64, value, sizeof(int64_t), ZC_MAX_DIMS);
    if (kind == KIND_POINTER_ARRAY)
        return tuple_of(KIND_OUTPUT, value, sizeof(void *), ZC_MAX_STATES);
    return scalar_to_python(kind, value);
}
