#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "cli/cli.h"

static const struct command {
    const char *name, *help;
    int (*run)(int argc, char **argv);
} commands[] = {{"train", "trains GPT-2 on a text file", zc_command_train},
                {"run", "starts a program on several ranks", zc_command_run},
                {"plan", "says whether a job fits, how fast it will be, and what to change", zc_command_plan},
                {"top", "shows a running job", zc_command_top},
                {"checkpoint", "describes, verifies or exports a checkpoint", zc_command_checkpoint},
                {"doctor", "checks this build and this machine", zc_command_doctor}};

static void print_usage(FILE *out) {
    fprintf(out, "usage: zerocast COMMAND [--help] ...\n       zerocast --version\n\n");
    for (size_t i = 0; i < ZC_COUNT_OF(commands); i++)
        fprintf(out, "  %-12s%s\n", commands[i].name, commands[i].help);
}

static int dispatch(int argc, char **argv) {
    const char *word = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < ZC_COUNT_OF(commands); i++)
        if (strcmp(word, commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    if (strcmp(word, "--version") == 0) {
        printf("zerocast %s\n", zc_version());
        return 0;
    }
    bool asked = strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
    if (*word && !asked)
        zc_log("there is no command \"%.200s\"", word);
    print_usage(asked ? stdout : stderr);
    return asked ? 0 : ZC_EXIT_BAD_INPUT;
}

int main(int argc, char **argv) {
    int status = dispatch(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    zc_log("cannot write the output: %s", strerror(errno));
    return status ? status : ZC_EXIT_FAILED;
}
