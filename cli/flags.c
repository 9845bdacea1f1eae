#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "cli/cli.h"

enum { HELPED = -1, REFUSED = -2, HELP_COLUMN = 22 };

static void print_help(const char *usage, const zc_flag *flags) {
    printf("usage: %s\n\n", usage);
    for (; flags->name; flags++) {
        int used = printf("  %s %s", flags->name, flags->value_name);
        printf("%*s%s\n", HELP_COLUMN - used, "", flags->help);
    }
}

static zc_status store(const zc_flag *flag, const char *value) {
    if (flag->text) {
        *flag->text = value;
    } else if (flag->sets) {
        if (flag->sets->set_count == ZC_MAX_SETS)
            return ZC_FAIL(ZC_ERR_INPUT, "%s may be given at most %d times", flag->name, ZC_MAX_SETS);
        flag->sets->sets[flag->sets->set_count++] = value;
    } else {
        char *end;
        errno = 0;
        *flag->number = strtoll(value, &end, 10);
        if (errno || end == value || *end || *flag->number < flag->least || *flag->number > flag->most)
            return ZC_FAIL(ZC_ERR_INPUT, "%s is \"%.80s\"; it must be a whole number from %lld to %lld", flag->name,
                           value, (long long)flag->least, (long long)flag->most);
    }
    return ZC_OK;
}

static zc_status take_flag(char **argv, int *at, const zc_flag *flag) {
    const char *word = argv[*at];
    size_t length = strcspn(word, "=");
    while (flag->name && (strlen(flag->name) != length || strncmp(flag->name, word, length) != 0))
        flag++;
    if (!flag->name)
        return ZC_FAIL(ZC_ERR_INPUT, "%s does not take \"%.200s\"; see zerocast %s --help", argv[0], word, argv[0]);
    if (flag->present) {
        *flag->present = true;
        return word[length] ? ZC_FAIL(ZC_ERR_INPUT, "%s takes no value", flag->name) : ZC_OK;
    }
    const char *value = word[length] ? word + length + 1 : argv[++*at];
    if (!value)
        return ZC_FAIL(ZC_ERR_INPUT, "%s needs a value: %s %s", flag->name, flag->name, flag->value_name);
    return store(flag, value);
}

int zc_flags_parse(int argc, char **argv, const char *usage, const zc_flag *flags, bool takes_program) {
    for (int at = 1; at < argc; at++) {
        if (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0) {
            print_help(usage, flags);
            return HELPED;
        }
        if (takes_program && (argv[at][0] != '-' || strcmp(argv[at], "--") == 0))
            return at + (argv[at][0] == '-');
        if (take_flag(argv, &at, flags) != ZC_OK) {
            zc_exit_for_bad_input();
            return REFUSED;
        }
    }
    return argc;
}

static zc_status apply_set(zc_config *config, const char *assignment) {
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return ZC_FAIL(ZC_ERR_INPUT, "--set \"%.200s\" lacks a value; write KEY=VALUE", assignment);
    char *key = strndup(assignment, (size_t)(equals - assignment));
    zc_status status = key ? zc_config_set(config, key, equals + 1) : ZC_NO_MEMORY();
    free(key);
    return status;
}

zc_status zc_config_from_flags(const zc_config_flags *flags, zc_config **config) {
    ZC_TRY(flags->path ? zc_config_load(flags->path, config) : zc_config_parse("{}", config));
    for (int i = 0; i < flags->set_count; i++)
        ZC_TRY(apply_set(*config, flags->sets[i]));
    return ZC_OK;
}

zc_layering zc_layering_for(const zc_settings *settings) {
    bool has_stages = settings->pipe_stages > 1,
         recomputes = settings->recompute.rule || settings->recompute.run_length;
    return (zc_layering){has_stages && settings->pipeline.schedule == ZC_ZERO_BUBBLE ? ZC_SPLIT
                         : has_stages || recomputes                                  ? ZC_LAYERED
                                                                                     : ZC_WHOLE,
                         settings->dtype, (size_t)settings->micro_batch,
                         .is_timed = has_stages && strcasecmp(settings->pipeline.partition, "time") == 0};
}

int zc_exit_for_bad_input(void) {
    zc_log_lines("", zc_last_error());
    return ZC_EXIT_BAD_INPUT;
}
