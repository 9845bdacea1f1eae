#include "actors/recovery/briefing.h"

#include <stdio.h>
#include <zmq.h>

#include "actors/recovery/view_change.h"
#include "base/machine.h"
#include "transport/address.h"
#include "transport/channel.h"

/* For one agent, which may be frozen. */
#define PATIENCE_S 2.0
enum { PROBE_MS = 100 };

static zc_status ask(zc_network *network, const char *endpoint, zc_text *briefing, bool *has_answer) {
    zc_channel *channel = NULL;
    zc_view_message question = {.word = ZC_QUESTION};
    const char *bytes = NULL;
    size_t size = 0;
    ZC_TRY(zc_channel_connect(network, ZMQ_DEALER, endpoint, &channel));
    zc_channel_send_frame(channel, NULL, (const char *)&question, sizeof question);
    for (double end = zc_now() + PATIENCE_S; !*has_answer && zc_now() < end;) {
        zc_channel_await(channel, -1, end - zc_now());
        *has_answer = zc_channel_receive_frame(channel, NULL, &bytes, &size);
    }
    if (*has_answer && size)
        zc_text_append(briefing, bytes, size);
    zc_channel_drop_unsent(channel);
    zc_channel_close(&channel);
    return ZC_OK;
}

zc_status zc_briefing_fetch(const char *endpoints, const char *job_key, double timeout_s, zc_text *briefing) {
    zc_network network = {.job_key = job_key};
    bool has_answer = false;
    double end = zc_now() + timeout_s;
    zc_status status = ZC_OK;
    ZC_TRY(zc_network_open(&network));
    for (bool any_listens = true; status == ZC_OK && !has_answer && any_listens && zc_now() < end;) {
        any_listens = false;
        for (const char *next = endpoints; status == ZC_OK && *next && !has_answer; next += *next == ',') {
            char endpoint[ZC_MEMBER_ENDPOINT];
            size_t length = strcspn(next, ",");
            snprintf(endpoint, sizeof endpoint, "%.*s", (int)length, next);
            next += length;
            if (zc_endpoint_refuses(endpoint, PROBE_MS))
                continue;
            any_listens = true;
            status = ask(&network, endpoint, briefing, &has_answer);
        }
    }
    zc_network_close(&network);
    ZC_TRY(status);
    if (!has_answer)
        return ZC_FAIL(ZC_ERR_PEER, ZC_NOBODY_ANSWERS);
    return briefing->failed ? ZC_NO_MEMORY() : ZC_OK;
}
