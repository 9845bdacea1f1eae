/* Chooses the device, and the transport that goes with it. In the order of joining; the ticket is rank 0's. */
#pragma once

#include "engine/world/world.h"

zc_status zc_backend_open_device(zc_world *world);
zc_status zc_backend_make_ticket(const zc_world *world, zc_ticket *ticket);
zc_status zc_backend_open_transport(zc_world *world, const zc_ticket *ticket);
void zc_backend_close_ticket(const zc_world *world, const zc_ticket *ticket);
void zc_backend_close_streams(zc_world *world);
