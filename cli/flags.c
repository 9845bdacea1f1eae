#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "cli/cli.h"

enum { HELPED = -1, REFUSED = -2, HELP_COLUMN = 22, MOST_FLAGS = 64, FIRST_FLAG = 256 };

static void print_help(const char *usage, const zc_flag *flags) {
    printf("usage: %s\n\n", usage);
    for (; flags->name; flags++) {
        int used = printf("  %s %s", flags->name, flags->value_name);
        printf("%*s%s\n", HELP_COLUMN - used, "", flags->help);
    }
}

static zc_status store(const zc_flag *flag, const char *value) {
    if (flag->present) {
        *flag->present = true;
    } else if (flag->text) {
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

/* `found` is what getopt_long made of `word`. It also takes a flag's first letters, which a later flag could claim. */
static zc_status take_flag(const char *command, const char *word, int found, const zc_flag *flags) {
    int number = (found == '?' || found == ':' ? optopt : found) - FIRST_FLAG;
    const zc_flag *flag = number < 0 ? NULL : &flags[number];
    if (!flag || strcspn(word, "=") != strlen(flag->name))
        return ZC_FAIL(ZC_ERR_INPUT, "%s does not take \"%.200s\"; see zerocast %s --help", command, word, command);
    if (found == ':')
        return ZC_FAIL(ZC_ERR_INPUT, "%s needs a value: %s %s", flag->name, flag->name, flag->value_name);
    if (found == '?')
        return ZC_FAIL(ZC_ERR_INPUT, "%s takes no value", flag->name);
    return store(flag, optarg);
}

int zc_flags_parse(int argc, char **argv, const char *usage, const zc_flag *flags, bool takes_program) {
    struct option options[MOST_FLAGS + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < MOST_FLAGS && flags[i].name; i++)
        options[i + 1] = (struct option){flags[i].name + 2, !flags[i].present, NULL, FIRST_FLAG + i};
    zc_status status = ZC_OK;
    optind = 0; /* it starts afresh */
    for (int at = 1, found; status == ZC_OK && (found = getopt_long(argc, argv, "+:h", options, NULL)) != -1;
         at = optind) {
        if (found == 'h') {
            print_help(usage, flags);
            return HELPED;
        }
        status = take_flag(argv[0], argv[at], found, flags);
    }
    if (status == ZC_OK && optind < argc && !takes_program)
        status = take_flag(argv[0], argv[optind], 0, flags);
    if (status == ZC_OK)
        return optind;
    zc_exit_for_bad_input();
    return REFUSED;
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
