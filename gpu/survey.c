#include "gpu/survey.h"

#include <stdio.h>

#include "base/library.h"

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

/* Each returns 0 if it succeeds. */
typedef struct driver {
    unsigned (*DriverGetVersion)(int *version);
    unsigned (*Init)(unsigned flags);
    unsigned (*DeviceGetCount)(int *count);
    unsigned (*DeviceGet)(int *device, int index);
    unsigned (*DeviceGetName)(char *name, int room, int device);
    unsigned (*DeviceGetAttribute)(int *value, unsigned attribute, int device);
    unsigned (*DeviceTotalMem_v2)(size_t *bytes, int device);
} driver;

static void read_release(zc_gpu_survey *survey) {
    FILE *file = fopen("/sys/module/nvidia/version", "re");
    if (!file)
        return;
    if (fscanf(file, "%31[0-9.]", survey->release) != 1)
        survey->release[0] = 0;
    fclose(file);
}

zc_gpu_survey zc_gpus_survey(void) {
    /* clang-format off */
#define CALL(name) {"cu" #name, offsetof(driver, name)}
    static const zc_symbol symbols[] = {CALL(DriverGetVersion), CALL(Init), CALL(DeviceGetCount), CALL(DeviceGet),
                                        CALL(DeviceGetName), CALL(DeviceGetAttribute), CALL(DeviceTotalMem_v2)};
    /* clang-format on */
    zc_gpu_survey survey = {0};
    driver call;
    /* The toolkit's stub of the driver has every function, and fails in each. */
    if (zc_library_load("libcuda.so.1", symbols, ZC_COUNT_OF(symbols), &call) != ZC_OK ||
        call.DriverGetVersion(&survey.cuda))
        return (zc_gpu_survey){0};
    read_release(&survey);
    if (call.Init(0) || call.DeviceGetCount(&survey.count))
        survey.count = 0;
    for (int index = 0, device; index < survey.count && index < ZC_SURVEYED_GPUS; index++) {
        zc_gpu_facts *gpu = &survey.gpus[index];
        if (call.DeviceGet(&device, index))
            continue;
        call.DeviceGetName(gpu->name, sizeof gpu->name - 1, device);
        call.DeviceGetAttribute(&gpu->major, CAPABILITY_MAJOR, device);
        call.DeviceGetAttribute(&gpu->minor, CAPABILITY_MINOR, device);
        call.DeviceTotalMem_v2(&gpu->bytes, device);
    }
    return survey;
}

const char *zc_driver_for_cuda(int major) {
    return major <= 12 ? "driver 525 or later" : major == 13 ? "driver 580 or later" : "a driver for that CUDA";
}
