#include "cli/cli.h"
int zc_command_plan(int argc, char **argv) {(void)argv; return argc;}
