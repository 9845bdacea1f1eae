/* ZeroMQ accepts connections without limit, and aborts the process once descriptors run out. So a relay listens in
 * its place, admits a bounded number, and passes their bytes on to a socket that only this process can reach. */
#pragma once

#include "transport/address.h"

/* A connection takes the relay's two descriptors and ZeroMQ's one. */
enum { ZC_DESCRIPTORS_PER_CONNECTION = 3 };

/* Many probes, since it is for the heartbeats to say when a silent rank is lost. */
enum { ZC_KEEPALIVE_S = 5, ZC_KEEPALIVE_PROBES = 120 };

typedef struct zc_relay zc_relay;

typedef struct zc_relay_options {
    const char *endpoint; /* ipc:// admits only this user; behind tcp:// ZeroMQ must ask for CURVE */
    const char *inner;    /* where ZeroMQ listens, as ipc://@NAME */
    int connections;      /* at a time; those that make no handshake give way to newcomers */
    bool is_read_slowly;  /* so few connections are admitted between calls of zc_relay_note_drained */
} zc_relay_options;

/* Puts the new relay at the head of the list `*relays`. */
zc_status zc_relay_start(const zc_relay_options *options, zc_relay **relays);
/* With a port in place of a wildcard. */
const char *zc_relay_endpoint(const zc_relay *relay);
/* All that has come so far was read. */
void zc_relay_note_drained(zc_relay *relay);
/* Frees the endpoint. The connections last until ZeroMQ has sent its last words. */
void zc_relay_stop_listening(zc_relay *relay);
/* The whole list, after ZeroMQ's context has ended. */
void zc_relay_destroy(zc_relay **relays);
