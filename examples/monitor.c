/* A monitoring actor of your own. It needs ZeroMQ and msgpack-c, and nothing of Zerocast.
 *
 *     build/example-monitor ENDPOINT
 */
#include <msgpack.h>
#include <stdio.h>
#include <zmq.h>

enum { PATIENCE_MS = 15000 };

static bool is(msgpack_object value, const char *text) {
    return value.type == MSGPACK_OBJECT_STR && value.via.str.size == strlen(text) &&
           memcmp(value.via.str.ptr, text, strlen(text)) == 0;
}

static msgpack_object field(msgpack_object map, const char *key) {
    for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++)
        if (is(map.via.map.ptr[i].key, key))
            return map.via.map.ptr[i].val;
    return (msgpack_object){MSGPACK_OBJECT_NIL};
}

/* False once the job has ended. */
static bool handle(msgpack_object event) {
    msgpack_object type = field(event, "type"), loss = field(event, "loss");
    msgpack_object text = field(event, is(type, "end") ? "failure" : "text");
    if (is(type, "step") && loss.type == MSGPACK_OBJECT_FLOAT64)
        printf("step %llu  loss %.4f\n", (unsigned long long)field(event, "step").via.u64, loss.via.f64);
    if (text.type == MSGPACK_OBJECT_STR)
        printf("%.*s\n", (int)text.via.str.size, text.via.str.ptr);
    fflush(stdout);
    return !is(type, "end");
}

int main(int argc, char **argv) {
    static const char subscribe[] = "\x92\x01\xa9subscribe"; /* [1, "subscribe"] */
    void *context = zmq_ctx_new(), *socket = zmq_socket(context, ZMQ_DEALER);
    zmq_setsockopt(socket, ZMQ_RCVTIMEO, &(int){PATIENCE_MS}, sizeof(int));
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    bool runs = argc == 2 && zmq_connect(socket, argv[1]) == 0 && zmq_send(socket, subscribe, strlen(subscribe), 0) > 0;
    bool has_ended = false;

    zmq_msg_t frame;
    msgpack_unpacked event;
    zmq_msg_init(&frame);
    msgpack_unpacked_init(&event);
    while (runs && !has_ended && zmq_msg_recv(&frame, socket, 0) >= 0)
        if (msgpack_unpack_next(&event, zmq_msg_data(&frame), zmq_msg_size(&frame), NULL) == MSGPACK_UNPACK_SUCCESS)
            has_ended = !handle(event.data);
    if (!has_ended)
        fprintf(stderr, "%s\n", runs ? "the job does not answer" : "usage: example-monitor ENDPOINT");
    msgpack_unpacked_destroy(&event);
    zmq_msg_close(&frame);
    zmq_close(socket);
    zmq_ctx_term(context);
    return !has_ended;
}
