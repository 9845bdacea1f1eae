/* What `zerocast train` checks of the places that it writes to, before any training. */
#pragma once

#include "conf/settings.h"
#include "trainer/train.h"

/* Makes the folder of --out, and keeps other trainers from it for as long as this job lasts. */
zc_status zc_train_claim_folder(const zc_training *training, const zc_settings *settings, int64_t ranks, bool restarts);
/* Refuses a --log-json that is the data, the config, or a file of the model or of a checkpoint. */
zc_status zc_train_check_log(const zc_training *training, const char *log, const char *config);
