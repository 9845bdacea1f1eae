/* The supervisor's first job, done before any loop runs: all ranks meet at rank 0's address. */
#pragma once

#include "actors/supervisor/rendezvous_state.h"

/* Ranks leave with a new and secret `network->key`. */
zc_status zc_rendezvous_run(zc_rendezvous *rendezvous, zc_network *network);
