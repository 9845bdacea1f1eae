/* The simulated machine: its settings, its faults and its reports. */
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/numbers.h"
#include "sim.hpp"

/* These are there only in a Python process. */
extern "C" {
int Py_IsInitialized() __attribute__((weak));
int PyGILState_Check() __attribute__((weak));
void *PyEval_SaveThread() __attribute__((weak));
void PyEval_RestoreThread(void *state) __attribute__((weak));
}

namespace sim {

Lock lock;
cudaError_t sticky_error = cudaSuccess;
int collectives_in_flight = 0;
static thread_local bool device_is_set = false;

void Lock::lock() {
    if (try_lock())
        return;
    void *python = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::recursive_mutex::lock();
    if (python)
        PyEval_RestoreThread(python);
}

void report(const char *format, ...) {
    char sentence[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU of rank %ld: %s\n", setting("RANK", 0), sentence);
    _exit(99);
}

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? strtol(text, nullptr, 10) : otherwise;
}

static uint64_t first_state(long number) {
    return zc_mix((uint64_t)number, (uint64_t)setting("RANK", 0));
}

static uint64_t state = first_state(setting("ZC_SIM_SEED", 0));

void seed(long number) {
    state = first_state(number);
}

uint64_t draw(uint64_t limit) {
    state = zc_mix(state, 0);
    return state % limit;
}

bool fault_strikes(const char *kind) {
    static long occasions = 0;
    const char *fault = getenv("ZC_SIM_FAULT");
    if (!fault || strncmp(fault, kind, strlen(kind)) != 0)
        return false;
    char *rest;
    return strtol(fault + strlen(kind) + 1, &rest, 10) == setting("RANK", 0) &&
           ++occasions == strtol(rest + 1, nullptr, 10);
}

Call::Call(const char *name) {
    if (!device_is_set)
        report("%s on a thread that has not called cudaSetDevice", name);
}

} // namespace sim

using namespace sim;

cudaError_t cudaDriverGetVersion(int *version) {
    *version = (int)setting("ZC_SIM_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (setting("ZC_SIM_DRIVER", CUDART_VERSION) < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    *count = (int)setting("ZC_SIM_GPUS", 8);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    device_is_set = true;
    return device < setting("ZC_SIM_GPUS", 8) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    /* So few processors that a grid must stride. */
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 1;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    Call call(__func__);
    return sticky_error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory"
           : error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                              : "a simulated error";
}
