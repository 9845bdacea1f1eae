/* A *briefing* is what a new rank must know before it can describe its model. Any member's agent hands it out. */
#pragma once

#include "base/status.h"
#include "base/text.h"

enum { ZC_MAX_BRIEFING = 8 << 20 };

/* `endpoints` has those of some agents, between commas. `job_key` may be NULL. */
zc_status zc_briefing_fetch(const char *endpoints, const char *job_key, double timeout_s, zc_text *briefing);
