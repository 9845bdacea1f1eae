/* A libcuda.so.1 that lists two GPUs, and can do nothing with them. ZC_SIM_DRIVER is its version. */
#include <stdio.h>
#include <stdlib.h>

unsigned cuDriverGetVersion(int *version) {
    const char *text = getenv("ZC_SIM_DRIVER");
    *version = text ? atoi(text) : 13000;
    return 0;
}

unsigned cuInit(unsigned flags) {
    return flags;
}

unsigned cuDeviceGetCount(int *count) {
    *count = 2;
    return 0;
}

unsigned cuDeviceGet(int *device, int index) {
    *device = 100 + index;
    return 0;
}

unsigned cuDeviceGetName(char *name, int room, int device) {
    snprintf(name, (size_t)room, "Model %d", device);
    return 0;
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    *value = attribute == 75 ? 9 : device - 100;
    return 0;
}

unsigned cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = (size_t)(device - 20) << 30;
    return 0;
}
