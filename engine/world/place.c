#include "engine/world/place.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "actors/supervisor/rendezvous.h"
#include "base/launcher.h"
#include "base/machine.h"
#include "base/numbers.h"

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

/* Launchers nest, and their variables are inherited. So one whole set counts: the first whose `proof` is there. */
static const struct launcher {
    const char *proof, *rank, *world_size, *local_rank, *local_size, *job;
} launchers[] = {
    {"WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", NULL}, /* MPICH's and Intel's */
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", NULL, "SLURM_JOB_ID"},
    {"PMI_RANK", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", "PALS_APID"}};

static const struct launcher *find_launcher(void) {
    for (size_t i = 0; i < ZC_COUNT_OF(launchers); i++)
        if (variable(launchers[i].proof))
            return &launchers[i];
    return NULL;
}

/* From a list such as "8(x3),4". */
static zc_status read_slurm_node_size(int *size) {
    const char *list = variable("SLURM_STEP_TASKS_PER_NODE");
    int node = 0;
    ZC_TRY(read_variable("SLURM_NODEID", 0, INT32_MAX, &node));
    for (char *end; list && node >= 0; list = strchr(end, ',') ? strchr(end, ',') + 1 : NULL) {
        *size = (int)strtol(list, &end, 10);
        node -= strncmp(end, "(x", 2) == 0 ? (int)strtol(end + 2, NULL, 10) : 1;
    }
    return ZC_OK;
}

static zc_status read_ranks(zc_world_options *place) {
    const struct launcher *names = find_launcher();
    place->rank = place->local_rank = 0;
    place->local_size = ZC_FIND_NODES;
    place->world_size = 1;
    if (!names)
        return ZC_OK;
    if (!variable(names->world_size))
        return ZC_FAIL(ZC_ERR_INPUT, "the environment has a launcher's %s, but no %s; set RANK and WORLD_SIZE",
                       names->proof, names->world_size);
    ZC_TRY(read_variable(names->world_size, 1, INT32_MAX, &place->world_size));
    if (place->world_size > 1 && !variable(names->rank))
        return ZC_FAIL(ZC_ERR_INPUT, "the environment has %s=%d, but no %s", names->world_size, place->world_size,
                       names->rank);
    ZC_TRY(read_variable(names->rank, 0, place->world_size - 1, &place->rank));
    ZC_TRY(names == launchers ? read_variable("LOCAL_SIZE", 1, place->world_size, &place->local_size) : ZC_OK);
    ZC_TRY(names->local_size ? read_variable(names->local_size, 1, place->world_size, &place->local_size)
                             : read_slurm_node_size(&place->local_size));
    place->local_rank = place->rank;
    return read_variable(names->local_rank, 0, place->world_size - 1, &place->local_rank);
}

static uint64_t digest_text(uint64_t digest, const char *text) {
    for (; text && *text; text++)
        digest = zc_mix(digest, (unsigned char)*text);
    return digest;
}

static uint64_t digest_of(uint64_t digest, const char *name) {
    return digest_text(digest, name ? variable(name) : NULL);
}

void zc_place_identify(const zc_world_options *place, const zc_cores *cores, zc_rank_info *info) {
    const struct launcher *names = find_launcher();
    info->secret = digest_text(0, place->job_key ? place->job_key : variable("ZEROCAST_JOB_KEY"));
    info->job = names ? digest_of(digest_of(0, names->job), names->local_size ? NULL : "SLURM_STEP_ID") : 0;
    /* Not torchrun's count, which each node keeps for itself. It ends a node's ranks before it starts the next. */
    info->attempt = digest_of(0, "ZEROCAST_RESTART_COUNT");
    info->node = zc_node_digest();
    info->mask = cores->mask_digest;
    info->quota = cores->quota_digest;
}

zc_status zc_place_read_ports(zc_port_range *ports) {
    const char *text = variable("ZEROCAST_PORT_RANGE");
    *ports = (zc_port_range){0};
    if (!text)
        return ZC_OK;
    char *end;
    long first = strtol(text, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : 0;
    if (*end || first < 1 || last <= first || last > LAST_PORT)
        return ZC_FAIL(ZC_ERR_INPUT, "ZEROCAST_PORT_RANGE is \"%.40s\"; it must be two ports, as in 29510-29599", text);
    *ports = (zc_port_range){(int)first, (int)last};
    return ZC_OK;
}

zc_status zc_place_read_join(const char *join, int *first_size, const char **endpoints) {
    char *end;
    long size = strtol(join, &end, 10);
    if (size < 1 || size > ZC_MAX_RANKS || strlen(join) >= ZC_MAX_JOIN ||
        (strncmp(end, ",ipc://", strlen(",ipc://")) != 0 && strncmp(end, ",tcp://", strlen(",tcp://")) != 0))
        return ZC_FAIL(ZC_ERR_INPUT,
                       "\"%.80s\" names no job to join; give what the job has printed, such as 4,tcp://10.0.0.5:41235",
                       join);
    *first_size = (int)size;
    *endpoints = end + 1;
    return ZC_OK;
}

static zc_status check(const zc_world_options *place) {
    if (place->rank < 0 || place->rank >= place->world_size || place->local_rank < 0 ||
        place->local_rank >= (place->local_size ? place->local_size : place->world_size) ||
        place->local_size > place->world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "rank %d of %d, with local rank %d of %d, is no place in a job", place->rank,
                       place->world_size, place->local_rank, place->local_size);
    if (place->local_size > ZC_MAX_NODE_RANKS || place->world_size > ZC_MAX_RANKS)
        return ZC_FAIL(ZC_ERR_INPUT, "the job has %d ranks, %d on this node; the limits are %d and %d",
                       place->world_size, place->local_size, ZC_MAX_RANKS, ZC_MAX_NODE_RANKS);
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
    given.join = given.join ? given.join : variable(ZC_JOIN_VARIABLE);
    if (given.world_size == 0)
        ZC_TRY(read_ranks(&given));
    const char *address = given.address ? given.address : variable("MASTER_ADDR");
    /* Without rank 0's address there can be no other node. */
    if (given.local_size == ZC_FIND_NODES && address && given.world_size > 1) {
        given.local_size = 0;
    } else if (given.local_size == 0 || given.local_size == ZC_FIND_NODES) {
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
    given.timeout_s = given.timeout_s > 0 ? given.timeout_s : DEFAULT_TIMEOUT_S;
    given.op_timeout_s = given.op_timeout_s > 0 ? given.op_timeout_s : DEFAULT_OP_TIMEOUT_S;
    if (!address && given.local_size < given.world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "the job has several nodes, so set MASTER_ADDR to the address of rank 0's");
    *place = given;
    place->address = strdup(address ? address : "127.0.0.1");
    return place->address ? ZC_OK : ZC_NO_MEMORY();
}
