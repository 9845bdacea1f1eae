/* Ways to offload the toy at stage 3, as keys for the top of a config. Swap files go to the working folder. */
#pragma once

#define STATE_TO(device, more) "zero_optimization.offload_optimizer: {device: '" device "', nvme_path: '.'" more "}, "
#define WEIGHTS_TO(device, more) "zero_optimization.offload_param: {device: '" device "', nvme_path: '.'" more "}, "
#define SMALL_PIECES "zero_optimization.sub_group_size: 1, "
#define ALL_ON_DISK STATE_TO("nvme", "") WEIGHTS_TO("nvme", ", max_in_cpu: 0")

static const char *const toy_offloads[] = {
    STATE_TO("nvme", ""),
    STATE_TO("nvme", ", fast_init: true, buffer_count: 1, pin_memory: false") SMALL_PIECES,
    STATE_TO("nvme", ", ratio: 0.4") SMALL_PIECES "aio: {block_size: 1, queue_depth: 2, single_submit: true}, ",
    STATE_TO("cpu", "") SMALL_PIECES,
    STATE_TO("cpu", ", ratio: 0.5, pin_memory: false"),
    /* The rest need stage 3. */
    STATE_TO("cpu", "") WEIGHTS_TO("cpu", ""),
    STATE_TO("cpu", ", ratio: 0.5") WEIGHTS_TO("nvme", ", max_in_cpu: 1500") SMALL_PIECES,
    WEIGHTS_TO("cpu", ", pin_memory: false") SMALL_PIECES,
    WEIGHTS_TO("nvme", ", max_in_cpu: 0, buffer_count: 1, buffer_size: 1"),
    STATE_TO("nvme", "") WEIGHTS_TO("cpu", ""),
    ALL_ON_DISK SMALL_PIECES "aio: {overlap_events: false, intra_op_parallelism: 2}, ",
    ALL_ON_DISK,
};
enum { TOY_OFFLOADS = sizeof toy_offloads / sizeof toy_offloads[0], TOY_OFFLOADS_BELOW_STAGE_3 = 5 };
