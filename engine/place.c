/* Who this process is, from the host's options or from its launcher. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "actors/supervisor/rendezvous.h"
#include "base/machine.h"
#include "engine/world.h"

enum { DEFAULT_PORT = 29501, LAST_PORT = 65535, MOST_THREADS = 1024 };
#define DEFAULT_TIMEOUT_S 10
#define DEFAULT_OP_TIMEOUT_S 600

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

/* Leaves `value` alone if the variable is unset. */
static zc_status read_variable(const char *name, int least, int most, int *value) {
    const char *text = variable(name);
    if (!text)
        return ZC_OK;
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < least || number > most)
        return ZC_FAIL(ZC_ERR_INPUT, "the environment's %s is \"%.40s\"; it must be a whole number from %d to %d", name,
                       text, least, most);
    *value = (int)number;
    return ZC_OK;
}

static zc_status read_ranks(zc_world_options *place) {
    place->rank = place->local_size = 0;
    place->world_size = 1;
    ZC_TRY(read_variable("WORLD_SIZE", 1, INT32_MAX, &place->world_size));
    if (place->world_size > 1 && !variable("RANK"))
        return ZC_FAIL(ZC_ERR_INPUT, "the environment has WORLD_SIZE=%d, but no RANK", place->world_size);
    ZC_TRY(read_variable("RANK", 0, place->world_size - 1, &place->rank));
    ZC_TRY(read_variable("LOCAL_SIZE", 1, place->world_size, &place->local_size));
    ZC_TRY(read_variable("LOCAL_WORLD_SIZE", 1, place->world_size, &place->local_size));
    place->local_rank = place->rank;
    return read_variable("LOCAL_RANK", 0, place->world_size - 1, &place->local_rank);
}

static zc_status check(const zc_world_options *place) {
    if (place->rank < 0 || place->rank >= place->world_size || place->local_rank < 0 ||
        place->local_rank >= place->local_size || place->local_size > place->world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "rank %d of %d, with local rank %d of %d, is no place in a job", place->rank,
                       place->world_size, place->local_rank, place->local_size);
    if (place->local_size != place->world_size || place->world_size > ZC_MAX_RANKS)
        return ZC_FAIL(ZC_ERR_INPUT,
                       "the job has %d ranks, %d on this node; Zerocast %s runs up to %d, all on one node",
                       place->world_size, place->local_size, zc_version(), ZC_MAX_RANKS);
    if (place->port < 0 || place->port > LAST_PORT || place->threads < 0 || place->threads > MOST_THREADS)
        return ZC_FAIL(ZC_ERR_INPUT, "port %d must be from 0 to %d, and threads %d from 0 to %d", place->port,
                       LAST_PORT, place->threads, MOST_THREADS);
    if (!(place->timeout_s >= 0 && place->op_timeout_s >= 0 && isfinite(place->timeout_s + place->op_timeout_s)))
        return ZC_FAIL(ZC_ERR_INPUT, "the timeouts %g and %g must be finite, and 0 or more", place->timeout_s,
                       place->op_timeout_s);
    return ZC_OK;
}

zc_status zc_place_resolve(const zc_world_options *options, zc_world_options *place) {
    zc_world_options given = {0};
    if (options)
        ZC_TRY(zc_struct_read(&given, sizeof given, options, "zc_world_options"));
    if (given.world_size == 0)
        ZC_TRY(read_ranks(&given));
    if (given.local_size == 0) {
        given.local_rank = given.rank;
        given.local_size = given.world_size;
    }
    ZC_TRY(check(&given));
    if (!given.port)
        ZC_TRY(read_variable("ZEROCAST_PORT", 1, LAST_PORT, &given.port));
    if (!given.port) {
        /* PyTorch's own store listens on MASTER_PORT. */
        given.port = DEFAULT_PORT - 1;
        ZC_TRY(read_variable("MASTER_PORT", 1, LAST_PORT - 1, &given.port));
        given.port++;
    }
    if (!given.threads)
        given.threads = (int)fmax(1, floor((double)zc_usable_cores() / given.local_size));
    given.timeout_s = given.timeout_s > 0 ? given.timeout_s : DEFAULT_TIMEOUT_S;
    given.op_timeout_s = given.op_timeout_s > 0 ? given.op_timeout_s : DEFAULT_OP_TIMEOUT_S;
    const char *address = given.address ? given.address : variable("MASTER_ADDR");
    *place = given;
    place->address = strdup(address ? address : "127.0.0.1");
    return place->address ? ZC_OK : ZC_NO_MEMORY();
}
