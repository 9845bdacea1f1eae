/* The calls that hand the runtime a function of Python's. The caller keeps that alive for as long as it may run. */
#include "python/binding/library.h"

enum { INTERRUPTED, ALLOCATE, DEALLOCATE };

/* An exception cannot travel through the runtime, so the package's functions catch their own. */
static void end_callback(PyObject *function, PyObject *result, PyGILState_STATE state) {
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    PyGILState_Release(state);
}

static bool interrupted(void *context) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *function = PyTuple_GetItem(context, INTERRUPTED), *result = PyObject_CallNoArgs(function);
    bool is_interrupted = result == Py_True;
    end_callback(function, result, state);
    return is_interrupted;
}

static void *allocate(void *context, size_t bytes) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *function = PyTuple_GetItem(context, ALLOCATE);
    PyObject *result = PyObject_CallFunction(function, "N", PyLong_FromSize_t(bytes));
    void *memory = NULL;
    if (result)
        TAKE(result, memory);
    end_callback(function, result, state);
    return memory;
}

static void deallocate(void *context, void *memory) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *function = PyTuple_GetItem(context, DEALLOCATE);
    end_callback(function, PyObject_CallFunction(function, "N", PyLong_FromVoidPtr(memory)), state);
}

/* world_join(options, callbacks, world). The tuple is (interrupted,), or (interrupted, allocate, deallocate). */
FUNCTION(world_join) {
    zc_world_options *options = has_arguments(count, 3) ? struct_in(arguments[0], KIND_WorldOptions) : NULL;
    zc_world **world;
    if (!options || !PyTuple_GetItem(arguments[1], INTERRUPTED) || !TAKE(arguments[2], world))
        return NULL;
    bool lends_memory = PyTuple_Size(arguments[1]) > DEALLOCATE;
    options->context = arguments[1];
    options->interrupted = interrupted;
    options->allocate = lends_memory ? allocate : NULL;
    options->deallocate = lends_memory ? deallocate : NULL;
    zc_status status;
    WITHOUT_GIL(status = library.world_join(options, world));
    return result_of(status);
}

static void update(void *function, const zc_optimizer_run *run) {
    PyGILState_STATE state = PyGILState_Ensure();
    end_callback(function, PyObject_CallFunction(function, "N", copy_of_struct(KIND_OptimizerRun, run)), state);
}

/* model_set_optimizer(model, function, states). The function gets an OptimizerRun. */
FUNCTION(model_set_optimizer) {
    zc_model *model;
    int states;
    if (!has_arguments(count, 3) || !TAKE(arguments[0], model) || !TAKE(arguments[2], states))
        return NULL;
    return result_of(library.model_set_optimizer(model, update, states, arguments[1]));
}

static const char *update_whole(void *function, const zc_owned_tensor *tensor) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(function, "N", copy_of_struct(KIND_OwnedTensor, tensor));
    const char *failure = result == Py_None ? NULL : "it raised an exception";
    if (result)
        TAKE(result, failure);
    end_callback(function, result, state);
    return failure;
}

/* model_set_tensor_optimizer(model, function, kind, state_bytes). The function gets an OwnedTensor. It returns None, or
 * why it has failed, in bytes that it keeps. */
FUNCTION(model_set_tensor_optimizer) {
    zc_model *model;
    const char *kind;
    double state_bytes;
    if (!has_arguments(count, 4) || !TAKE(arguments[0], model) || !TAKE(arguments[2], kind) ||
        !TAKE(arguments[3], state_bytes))
        return NULL;
    return result_of(library.model_set_tensor_optimizer(model, update_whole, kind, state_bytes, arguments[1]));
}

static PyObject *list_of(const zc_activation *activations, int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *item = copy_of_struct(KIND_Activation, &activations[i]);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static zc_status run_pass(void *function, zc_engine *Py_UNUSED(engine), zc_pass *pass) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(function, "NNN", copy_of_struct(KIND_Pass, pass),
                                             list_of(pass->inputs, pass->input_count),
                                             list_of(pass->output_grads, pass->output_grad_count));
    zc_status status = result == Py_None ? ZC_OK : ZC_ERR_INPUT;
    if (result)
        TAKE(result, pass->failure);
    end_callback(function, result, state);
    return status;
}

/* model_set_layers(model, function). The function gets a Pass, its inputs and its outputs' gradients. It returns None,
 * or why it has failed, in bytes that it keeps. */
FUNCTION(model_set_layers) {
    zc_model *model;
    if (!has_arguments(count, 2) || !TAKE(arguments[0], model))
        return NULL;
    return result_of(library.model_set_layers(model, run_pass, arguments[1]));
}
