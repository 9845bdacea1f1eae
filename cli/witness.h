/* Tells whether a signal went to the launcher alone. A terminal, timeout(1), Slurm and systemd signal the ranks too,
 * and passing it on would interrupt their clean-up. Nothing in the signal says which it was, so an idle process beside
 * the ranks is looked at. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* It keeps the caller's mask, which must block the signals. Negative if it could not start. */
pid_t zc_witness_start(void);
bool zc_witness_has_got(pid_t witness, int signal);
void zc_witness_stop(pid_t witness);
