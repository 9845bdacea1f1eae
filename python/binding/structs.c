/* A class for each struct. Its instances start as zeros, and take their members as keywords. */
#include "python/binding/values.h"

#include <stdalign.h>
#include <string.h>

typedef struct member {
    const char *name;
    size_t offset;
    value_kind kind;
} member;

typedef struct instance {
    PyObject base;
    value_kind kind;
    PyObject *kept; /* by member, the bytes that it points into */
    alignas(max_align_t) char data[];
} instance;

#define F(name) {#name, offsetof(owner, name), MEMBER_KIND(((owner *)NULL)->name)},
#define LIST_MEMBERS(class_name, type, members)          \
    static const member *members_of_##class_name(void) { \
        typedef type owner;                              \
        static const member all[] = {members{0}};        \
        return all;                                      \
    }
CLASSES(LIST_MEMBERS)

#define DESCRIBE(class_name, type, members) {"zerocast._binding." #class_name, sizeof(type), members_of_##class_name},
static struct {
    const char *name;
    size_t size;
    const member *(*members)(void);
    PyTypeObject *type;
} classes[] = {CLASSES(DESCRIBE)};

void *struct_in(PyObject *object, value_kind kind) {
    if (Py_TYPE(object) == classes[kind].type)
        return ((instance *)object)->data;
    PyErr_Format(PyExc_TypeError, "%R is no %s", object, classes[kind].name);
    return NULL;
}

static instance *allocate(value_kind kind) {
    instance *self = (instance *)PyType_GenericAlloc(classes[kind].type, 0);
    if (self)
        self->kind = kind;
    return self;
}

PyObject *copy_of_struct(value_kind kind, const void *source) {
    instance *self = allocate(kind);
    if (self)
        memcpy(self->data, source, classes[kind].size);
    return (PyObject *)self;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    value_kind kind = 0;
    while (classes[kind].type != type)
        kind++;
    instance *self = PyArg_ParseTuple(arguments, "") ? allocate(kind) : NULL;
    if (self && strcmp(classes[kind].members()->name, "size") == 0)
        memcpy(self->data, &classes[kind].size, sizeof(size_t));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; self && keywords && PyDict_Next(keywords, &at, &name, &value);)
        if (PyObject_SetAttr((PyObject *)self, name, value) < 0)
            Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    Py_XDECREF(((instance *)object)->kept);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *get(PyObject *object, void *closure) {
    const member *which = closure;
    return to_python(which->kind, ((instance *)object)->data + which->offset);
}

static int set(PyObject *object, PyObject *value, void *closure) {
    instance *self = (instance *)object;
    const member *which = closure;
    if (!value) {
        PyErr_Format(PyExc_AttributeError, "%s cannot be deleted", which->name);
        return -1;
    }
    if (!from_python(value, which->kind, self->data + which->offset))
        return -1;
    if (!PyBytes_Check(value) && !PyByteArray_CheckExact(value))
        return 0;
    self->kept = self->kept ? self->kept : PyDict_New();
    return self->kept ? PyDict_SetItemString(self->kept, which->name, value) : -1;
}

static PyObject *as_dict(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    PyObject *dict = PyDict_New();
    for (const member *which = classes[((instance *)object)->kind].members(); dict && which->name; which++) {
        PyObject *value = get(object, (void *)which);
        if (!value || PyDict_SetItemString(dict, which->name, value) < 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *as_bytes(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    const instance *self = (instance *)object;
    return PyBytes_FromStringAndSize(self->data, (Py_ssize_t)classes[self->kind].size);
}

static int is_set(PyObject *object) {
    const handle_box *handle = struct_in(object, KIND_Handle);
    return handle->value != NULL;
}

static bool add_class(PyObject *module, value_kind kind) {
    static PyMethodDef methods[] = {{"as_dict", as_dict, METH_NOARGS}, {"__bytes__", as_bytes, METH_NOARGS}, {0}};
    const member *members = classes[kind].members();
    size_t count = 0;
    while (members[count].name)
        count++;
    PyGetSetDef *properties = PyMem_Calloc(count + 1, sizeof *properties); /* the class lasts as long as the process */
    if (!properties)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        properties[i] = (PyGetSetDef){members[i].name, get, set, NULL, (void *)&members[i]};
    PyType_Slot slots[] = {{Py_tp_new, create},
                           {Py_tp_dealloc, destroy},
                           {Py_tp_getset, properties},
                           {Py_tp_methods, methods},
                           {kind == KIND_Handle ? Py_nb_bool : 0, is_set},
                           {0}};
    PyType_Spec spec = {classes[kind].name, (int)(sizeof(instance) + classes[kind].size), 0, Py_TPFLAGS_DEFAULT, slots};
    classes[kind].type = (PyTypeObject *)PyType_FromSpec(&spec);
    return classes[kind].type && PyModule_AddType(module, classes[kind].type) == 0;
}

bool add_classes(PyObject *module) {
    for (value_kind kind = 0; kind < CLASS_COUNT; kind++)
        if (!add_class(module, kind))
            return false;
    return true;
}
