/* What the parts of `zerocast doctor` share. Facts are printed at once, and what is wrong is kept for the end. */
#pragma once

#include "base/text.h"

typedef struct zc_findings {
    bool needs_gpus, needs_no_gpus; /* neither, to go by what the machine has */
    int ranks;                      /* on this node; 0 for one on each GPU */
    int gpus;                       /* that a job would use */
    zc_text problems, warnings;
    int problem_count;
} zc_findings;

void zc_doctor_fact(const char *subject, const char *format, ...) ZC_PRINTF(2, 3);
/* A problem stops a job. A warning slows one, or stops only some. Each gives the cause and the cure. */
void zc_doctor_problem(zc_findings *findings, const char *format, ...) ZC_PRINTF(2, 3);
void zc_doctor_warning(zc_findings *findings, const char *format, ...) ZC_PRINTF(2, 3);
/* Prints and frees the findings, and returns the exit status. */
int zc_doctor_conclude(zc_findings *findings);

void zc_doctor_check_gpus(zc_findings *findings);
/* After the GPUs, since some limits matter only to NCCL. */
void zc_doctor_check_limits(zc_findings *findings);
