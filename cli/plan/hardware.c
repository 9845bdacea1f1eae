#include "cli/plan/hardware.h"

#include <string.h>
#include <strings.h>

#include "base/text.h"

const char *const zc_rate_flags[ZC_RATE_COUNT] = {"--tflops", "--mfu",  "--hbm",  "--link",
                                                  "--nic",    "--pcie", "--dram", "--disk"};

/* CUDA, NCCL and the allocator's fragments need the rest. */
#define USABLE_SHARE 0.9
/* A link reaches this share of its peak. */
#define LINK_SHARE 0.8

/* Published peaks: dense TFLOP/s, and GB/s. `link` is half of the figure for both directions. */
static const struct gpu {
    const char *name;
    double gib, tflops, fp32_tflops, hbm, link;
} gpus[] = {{"H100", 80, 989, 67, 3350, 450},
            {"H200", 141, 989, 67, 4800, 450},
            {"B200", 180, 2250, 75, 8000, 900},
            {"A100", 80, 312, 19.5, 2039, 300},
            {"L40S", 48, 362, 91.6, 864, 32}};

/* The round figures of docs/cluster-model.md, and one NVMe drive for each GPU. */
static const double usual_rates[ZC_RATE_COUNT] = {
    [ZC_RATE_MFU] = 45, [ZC_RATE_NIC] = 45, [ZC_RATE_PCIE] = 25, [ZC_RATE_DRAM] = 40, [ZC_RATE_DISK] = 3};

static zc_status find_gpu(const char *name, const struct gpu **gpu) {
    zc_text names = {0};
    for (*gpu = gpus; *gpu < gpus + ZC_COUNT_OF(gpus); ++*gpu)
        if (strcasecmp((*gpu)->name, name) == 0)
            return ZC_OK;
    for (size_t i = 0; i < ZC_COUNT_OF(gpus); i++)
        zc_text_printf(&names, "%s%s", i ? ", " : "", gpus[i].name);
    zc_set_error("--gpu is \"%.80s\"; it must be one of %s. For another, give --memory and --tflops", name,
                 zc_text_string(&names));
    zc_text_free(&names);
    return ZC_ERR_INPUT;
}

static zc_status read_rate(zc_rate rate, const char *text, double *value) {
    double least = 0.001, most = rate == ZC_RATE_MFU ? 100 : 1e6;
    char *end;
    *value = zc_parse_number(text, &end);
    if (*end || !(*value >= least && *value <= most))
        return ZC_FAIL(ZC_ERR_INPUT, "%s is \"%.80s\"; it must be a number from %g to %.0f", zc_rate_flags[rate], text,
                       least, most);
    return ZC_OK;
}

zc_status zc_hardware_find(const char *name, const char *const stated[ZC_RATE_COUNT], bool computes_in_fp32,
                           zc_hardware *hardware) {
    const struct gpu *gpu = gpus;
    *hardware = (zc_hardware){.is_given = name || stated[ZC_RATE_TFLOPS]};
    if (name) {
        ZC_TRY(find_gpu(name, &gpu));
        hardware->name = gpu->name;
        hardware->usable = (uint64_t)(USABLE_SHARE * gpu->gib * 0x1p30);
    }
    memcpy(hardware->rates, usual_rates, sizeof usual_rates);
    hardware->rates[ZC_RATE_TFLOPS] = computes_in_fp32 ? gpu->fp32_tflops : gpu->tflops;
    hardware->rates[ZC_RATE_HBM] = gpu->hbm;
    hardware->rates[ZC_RATE_LINK] = LINK_SHARE * gpu->link;
    for (zc_rate rate = 0; rate < ZC_RATE_COUNT; rate++) {
        if (stated[rate] && !hardware->is_given)
            return ZC_FAIL(ZC_ERR_INPUT, "%s needs --gpu or --tflops beside it", zc_rate_flags[rate]);
        ZC_TRY(stated[rate] ? read_rate(rate, stated[rate], &hardware->rates[rate]) : ZC_OK);
    }
    return ZC_OK;
}
