#include "transport/guard.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "base/machine.h"

enum { KEY_BYTES = 32 };
/* The frames of a request in ZeroMQ's authentication protocol. */
enum { ZAP_VERSION, ZAP_NUMBER, ZAP_CLIENT_KEY = 6, ZAP_FRAMES };

typedef struct key_pair {
    unsigned char secret[KEY_BYTES], public[KEY_BYTES];
} key_pair;

struct zc_guard {
    key_pair server, client;
    void *requests;
    pthread_t thread;
};

static void derive(const char *role, const char *job_key, key_pair *pair) {
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    crypto_hash_sha256_update(&state, (const unsigned char *)role, strlen(role));
    crypto_hash_sha256_update(&state, (const unsigned char *)job_key, strlen(job_key));
    crypto_hash_sha256_final(&state, pair->secret);
    crypto_scalarmult_curve25519_base(pair->public, pair->secret);
}

/* CURVE alone admits any client that knows the server's public key. */
static void *check_clients(void *context) {
    zc_guard *guard = context;
    for (bool open = true; open;) {
        unsigned char frames[ZAP_FRAMES][KEY_BYTES] = {{0}};
        int sizes[ZAP_FRAMES] = {0}, more = 1;
        for (int i = 0; open && more; i += i + 1 < ZAP_FRAMES) {
            open = (sizes[i] = zmq_recv(guard->requests, frames[i], KEY_BYTES, 0)) >= 0;
            zmq_getsockopt(guard->requests, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
        }
        bool has_key = sizes[ZAP_CLIENT_KEY] == KEY_BYTES &&
                       sodium_memcmp(frames[ZAP_CLIENT_KEY], guard->client.public, KEY_BYTES) == 0;
        const char *reply[] = {"1.0", (const char *)frames[ZAP_NUMBER], has_key ? "200" : "400", "", "", ""};
        for (size_t i = 0; open && i < ZC_COUNT_OF(reply); i++)
            zmq_send(guard->requests, reply[i], strnlen(reply[i], KEY_BYTES),
                     i + 1 < ZC_COUNT_OF(reply) ? ZMQ_SNDMORE : 0);
    }
    zmq_close(guard->requests);
    return NULL;
}

static const char *choose_key(const char *job_key) {
    return job_key ? job_key : getenv("ZEROCAST_JOB_KEY");
}

bool zc_guard_has_key(const char *job_key) {
    return choose_key(job_key) && strlen(choose_key(job_key)) >= ZC_SHORTEST_JOB_KEY;
}

static zc_status make_guard(zc_guard **out, const char *job_key, void *context, const char *endpoint) {
    if (!zc_guard_has_key(job_key))
        return ZC_FAIL(
            ZC_ERR_INPUT,
            "%s needs a job key: set ZEROCAST_JOB_KEY to one secret of %d characters or more, for all that take part",
            endpoint, ZC_SHORTEST_JOB_KEY);
    zc_guard *guard = calloc(1, sizeof *guard);
    if (!guard)
        return ZC_NO_MEMORY();
    zc_status status = ZC_OK;
    guard->requests = zmq_socket(context, ZMQ_REP);
    if (sodium_init() < 0 || !guard->requests || zmq_bind(guard->requests, "inproc://zeromq.zap.01") != 0)
        status = ZC_FAIL(ZC_ERR_SYSTEM, "cannot check keys: %s", zmq_strerror(errno));
    derive("zerocast server ", job_key, &guard->server);
    derive("zerocast client ", job_key, &guard->client);
    if (status == ZC_OK)
        status = zc_thread_start(&guard->thread, "zc-guard", check_clients, guard);
    if (status == ZC_OK) {
        *out = guard;
        return ZC_OK;
    }
    zmq_close(guard->requests);
    free(guard);
    return status;
}

zc_status zc_guard_protect(zc_guard **guard, const char *job_key, void *context, void *socket, const char *endpoint,
                           bool binds) {
    ZC_TRY(*guard ? ZC_OK : make_guard(guard, choose_key(job_key), context, endpoint));
    const zc_guard *keys = *guard;
    int failed;
    if (binds)
        failed = zmq_setsockopt(socket, ZMQ_CURVE_SERVER, &(int){1}, sizeof(int)) ||
                 zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, keys->server.secret, KEY_BYTES) ||
                 zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, "zerocast", strlen("zerocast"));
    else
        failed = zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, keys->server.public, KEY_BYTES) ||
                 zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, keys->client.public, KEY_BYTES) ||
                 zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, keys->client.secret, KEY_BYTES);
    return failed ? ZC_FAIL(ZC_ERR_SYSTEM, "this ZeroMQ cannot protect %s: %s", endpoint, zmq_strerror(errno)) : ZC_OK;
}

void zc_guard_destroy(zc_guard **guard) {
    if (!*guard)
        return;
    pthread_join((*guard)->thread, NULL);
    sodium_memzero(*guard, sizeof **guard);
    free(*guard);
    *guard = NULL;
}
