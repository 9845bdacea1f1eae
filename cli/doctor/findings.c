/* How the doctor's report is laid out. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/doctor/doctor.h"

/* Paths and the environment are in these sentences, so they are kept from steering the terminal. */
#define FORMAT_INTO(line, format)                        \
    do {                                                 \
        va_list arguments;                               \
        va_start(arguments, format);                     \
        vsnprintf(line, sizeof line, format, arguments); \
        va_end(arguments);                               \
        zc_make_printable(line, strlen(line));           \
    } while (0)

void zc_doctor_fact(const char *subject, const char *format, ...) {
    char line[ZC_ERROR_MAX];
    FORMAT_INTO(line, format);
    printf("%-15s%s\n", subject, line);
    fflush(stdout); /* a broken driver may hang the next check */
}

void zc_doctor_problem(zc_findings *findings, const char *format, ...) {
    char line[ZC_ERROR_MAX];
    FORMAT_INTO(line, format);
    zc_text_printf(&findings->problems, "problem: %s\n", line);
    findings->problem_count++;
}

void zc_doctor_warning(zc_findings *findings, const char *format, ...) {
    char line[ZC_ERROR_MAX];
    FORMAT_INTO(line, format);
    zc_text_printf(&findings->warnings, "warning: %s\n", line);
}

int zc_doctor_conclude(zc_findings *findings) {
    printf("\n%s%s", zc_text_string(&findings->warnings), zc_text_string(&findings->problems));
    zc_text_free(&findings->warnings);
    zc_text_free(&findings->problems);
    if (findings->problem_count)
        return ZC_EXIT_FAILED;
    if (findings->gpus)
        printf("ready for jobs on %d GPU%s\n", findings->gpus, findings->gpus == 1 ? "" : "s");
    else
        printf("ready for jobs on the CPU\n");
    return 0;
}
