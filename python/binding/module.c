/* The module zerocast._binding: `step` is zc_step, and so on, with a failure as an exception. */
#include "python/binding/library.h"

/* EACH(M, a, b) is M(0, a) M(1, b). */
#define EACH_1(M, a) M(0, a)
#define EACH_2(M, a, b) EACH_1(M, a) M(1, b)
#define EACH_3(M, a, b, c) EACH_2(M, a, b) M(2, c)
#define EACH_4(M, a, b, c, d) EACH_3(M, a, b, c) M(3, d)
#define EACH_5(M, a, b, c, d, e) EACH_4(M, a, b, c, d) M(4, e)
#define EACH_6(M, a, b, c, d, e, f) EACH_5(M, a, b, c, d, e) M(5, f)
#define EACH_7(M, a, b, c, d, e, f, g) EACH_6(M, a, b, c, d, e, f) M(6, g)
#define EACH_8(M, a, b, c, d, e, f, g, h) EACH_7(M, a, b, c, d, e, f, g) M(7, h)
#define NINTH(a, b, c, d, e, f, g, h, ninth, ...) ninth
#define EACH(M, ...) \
    NINTH(__VA_ARGS__, EACH_8, EACH_7, EACH_6, EACH_5, EACH_4, EACH_3, EACH_2, EACH_1, )(M, __VA_ARGS__)

#define DECLARE(number, type) type value_##number;
#define READ(number, type) &&TAKE(arguments[number], value_##number)
#define PASS(number, type) , value_##number
#define AFTER_FIRST(first, ...) __VA_ARGS__
#define APPLY(function, ...) function(AFTER_FIRST(__VA_ARGS__))

#define IS_OF_TYPE(value, ...) __builtin_types_compatible_p(__typeof__(value), __VA_ARGS__)

#define WRAP(name, returned, assignment, ...)                                                              \
    static FUNCTION(call_##name) {                                                                         \
        _Static_assert(IS_OF_TYPE(library.name, returned(*)(__VA_ARGS__)),                                 \
                       "zerocast.h gives zc_" #name " another signature");                                 \
        EACH(DECLARE, __VA_ARGS__)                                                                         \
        if (!(has_arguments(count, NINTH(__VA_ARGS__, 8, 7, 6, 5, 4, 3, 2, 1, )) EACH(READ, __VA_ARGS__))) \
            return NULL;                                                                                   \
        zc_status status = ZC_OK;                                                                          \
        WITHOUT_GIL(assignment APPLY(library.name, EACH(PASS, __VA_ARGS__)));                              \
        return result_of(status);                                                                          \
    }
#define WRAP_CALL(name, ...) WRAP(name, zc_status, status =, __VA_ARGS__)
#define WRAP_VOID_CALL(name, ...) WRAP(name, void, , __VA_ARGS__)
CALLS(WRAP_CALL)
VOID_CALLS(WRAP_VOID_CALL)

static FUNCTION(version) {
    (void)arguments;
    return has_arguments(count, 0) ? PyUnicode_FromString(library.version()) : NULL;
}

static FUNCTION(backward_seed) {
    const zc_engine *engine;
    double seed;
    if (!has_arguments(count, 1) || !TAKE(arguments[0], engine))
        return NULL;
    WITHOUT_GIL(seed = library.backward_seed(engine));
    return PyFloat_FromDouble(seed);
}

/* world_failure(world) is the sentence of the job's failure, or None. It raises nothing, so any thread may ask. */
static FUNCTION(world_failure) {
    const zc_world *world;
    zc_status status;
    if (!has_arguments(count, 1) || !TAKE(arguments[0], world))
        return NULL;
    WITHOUT_GIL(status = library.world_check(world));
    return Py_BuildValue("y", status == ZC_OK ? NULL : library.last_error());
}

typedef struct weight {
    int tensor;
    const void *address;
} weight;

static zc_status turn(zc_engine *engine, int held, int wanted, weight *weights, Py_ssize_t count, void *stream) {
    zc_status status = held >= 0 ? library.release(engine, held, stream) : ZC_OK;
    if (status == ZC_OK && wanted >= 0)
        status = library.acquire(engine, wanted, stream);
    for (Py_ssize_t i = 0; status == ZC_OK && i < count; i++)
        status = library.weights(engine, weights[i].tensor, &weights[i].address);
    return status;
}

static PyObject *addresses_of(const weight *weights, Py_ssize_t count) {
    PyObject *addresses = PyTuple_New(count);
    for (Py_ssize_t i = 0; addresses && i < count; i++) {
        PyObject *address = to_python(KIND_INPUT, &weights[i].address);
        if (!address || PyTuple_SetItem(addresses, i, address) < 0)
            Py_CLEAR(addresses);
    }
    return addresses;
}

/* switch_unit(engine, held, wanted, tensors, stream) releases one unit and acquires another; -1 is none. It returns the
 * addresses of a tuple of the wanted unit's tensors. */
static FUNCTION(switch_unit) {
    zc_engine *engine;
    int held, wanted;
    void *stream;
    if (!has_arguments(count, 5) || !TAKE(arguments[0], engine) || !TAKE(arguments[1], held) ||
        !TAKE(arguments[2], wanted) || !TAKE(arguments[4], stream))
        return NULL;
    Py_ssize_t tensors = PyTuple_Size(arguments[3]), taken = 0;
    if (tensors < 0)
        return NULL;
    weight *weights = PyMem_Calloc((size_t)tensors, sizeof *weights);
    if (!weights)
        return PyErr_NoMemory();
    while (taken < tensors && TAKE(PyTuple_GetItem(arguments[3], taken), weights[taken].tensor))
        taken++;
    PyObject *result = NULL;
    if (taken == tensors) {
        zc_status status;
        WITHOUT_GIL(status = turn(engine, held, wanted, weights, tensors, stream));
        result = status == ZC_OK ? addresses_of(weights, tensors) : result_of(status);
    }
    PyMem_Free(weights);
    return result;
}

#define METHOD(name, function) {name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL},
#define WRAPPED(name, ...) METHOD(#name, call_##name)
#define OWN(name) METHOD(#name, name)
/* clang-format off */
static PyMethodDef methods[] = {
    CALLS(WRAPPED) VOID_CALLS(WRAPPED)
    OWN(load_library) OWN(version) OWN(backward_seed) OWN(world_failure) OWN(switch_unit)
    OWN(world_join) OWN(model_set_optimizer) OWN(model_set_tensor_optimizer) OWN(model_set_layers)
    {0}
};
/* clang-format on */

PyMODINIT_FUNC PyInit__binding(void);
PyMODINIT_FUNC PyInit__binding(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "zerocast._binding", NULL, -1, methods};
    PyObject *module = PyModule_Create(&definition);
#define ADD_CONSTANT(name) &&PyModule_AddIntConstant(module, #name, ZC_##name) == 0
    if (!(module && add_classes(module) CONSTANTS(ADD_CONSTANT)))
        Py_CLEAR(module);
    return module;
}
