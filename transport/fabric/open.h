/* libfabric's TCP provider as the cluster transport's network. It is loaded at run time, and needs no launcher's help.
 */
#pragma once

#include "transport/address.h"
#include "transport/p2p.h"

/* How to reach a rank. It must travel in secret. */
typedef struct zc_fabric_address {
    char host[ZC_MAX_ADDRESS]; /* a number; IPv6 in brackets */
    uint16_t port;
    unsigned char password[16];
} zc_fabric_address;

typedef struct zc_fabric_options {
    int rank, ranks, node_size;
    const char *listens;       /* a number, like `host` */
    int first_port, last_port; /* it takes a free one of these; with 0 for both, the system chooses */
    double timeout_s;          /* for the connections to be made */
    zc_fault *fault;
} zc_fabric_options;

/* Listens until `connect` has ended. `*addresses` is a table by rank, and has this rank's port and password; the caller
 * fills in the rest before `connect`. */
zc_status zc_fabric_open(const zc_fabric_options *options, zc_fabric_address **addresses, zc_p2p **p2p);
