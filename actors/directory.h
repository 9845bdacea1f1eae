/* The directory gives each rank a small entry from every other, over the control links, before there is a transport. */
#pragma once

#include "actors/actor.h"

enum { ZC_MAX_ENTRY = 96 };

/* All ranks send it LOOK_UP, as often as they like, and get DONE when the table is full. */
zc_status zc_directory_new(int rank, int ranks, zc_actor **actor);
