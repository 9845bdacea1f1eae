/* What the commands share: flags, configs and exit statuses. */
#pragma once

#include "conf/settings.h"
#include "trainer/layers.h"

enum { ZC_EXIT_FAILED = 1, ZC_EXIT_BAD_INPUT = 2, ZC_MAX_SETS = 256, ZC_DEFAULT_STEPS = 200 };

/* --config and --set */
typedef struct zc_config_flags {
    const char *path, *sets[ZC_MAX_SETS];
    int set_count;
} zc_config_flags;

/* Exactly one of the destinations is set. A list of flags ends with a NULL name. */
typedef struct zc_flag {
    const char *name, *value_name, *help;
    const char **text;
    int64_t *number;
    int64_t least, most;
    bool *present;
    zc_config_flags *sets;
} zc_flag;

#define ZC_CONFIG_FLAGS(flags)                                                                              \
    {"--config", "FILE", "a DeepSpeed or FairScale config, or a preset's name", .text = &(flags).path}, {   \
        "--set", "KEY=VALUE", "overrides a dotted key, such as zero_optimization.stage=3", .sets = &(flags) \
    }

/* Returns the index of the first argument that is no flag, which only a command that `takes_program` accepts.
 * A negative result means that the command is over, with zc_flags_exit_status of it. */
int zc_flags_parse(int argc, char **argv, const char *usage, const zc_flag *flags, bool takes_program);

static inline int zc_flags_exit_status(int parsed) {
    return parsed == -1 ? 0 : ZC_EXIT_BAD_INPUT;
}

zc_status zc_config_from_flags(const zc_config_flags *flags, zc_config **config);
/* How the trainer runs these settings. */
zc_layering zc_layering_for(const zc_settings *settings);
/* Prints zc_last_error(). */
int zc_exit_for_bad_input(void);

int zc_command_train(int argc, char **argv);
int zc_command_run(int argc, char **argv);
int zc_command_plan(int argc, char **argv);
int zc_command_top(int argc, char **argv);
int zc_command_checkpoint(int argc, char **argv);
int zc_command_doctor(int argc, char **argv);
