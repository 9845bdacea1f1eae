/* One rank of `zerocast train`: a caller that uses nothing of the engine but zerocast.h. */
#pragma once

#include "trainer/training.h"

/* Joins the job that the environment describes, trains, and leaves. Reports a failure on standard error, and
 * returns the exit status. */
int zc_train(const zc_training *training);
