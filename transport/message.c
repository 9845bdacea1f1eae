#include "transport/message.h"

#include <msgpack.h>

enum { FIELD_VERSION, FIELD_KEY, FIELD_TYPE, FIELD_TO, FIELD_ARGUMENTS, FIELD_BYTES, FIELD_COUNT };

static const struct shape {
    uint32_t arguments;
    bool has_bytes, remote;
    const char *name;
} shapes[] = {
#define DESCRIBE(NAME, name, traits, ...) \
    {(sizeof(zc_##name##_message) + 7) / 8, (traits)&ZC_WITH_BYTES, (traits)&ZC_REMOTE, #NAME},
    ZC_MESSAGE_TYPES(DESCRIBE)};

#define CHECK_SIZE(NAME, name, ...) \
    _Static_assert(sizeof(zc_##name##_message) <= 8 * (size_t)ZC_MAX_WORDS, #NAME " is too long");
ZC_MESSAGE_TYPES(CHECK_SIZE)

const char *zc_message_name(zc_message_type type) {
    return shapes[type].name;
}

typedef struct writer {
    char *frame;
    size_t length;
} writer;

static int append(void *context, const char *bytes, size_t size) {
    writer *out = context;
    if (size && out->length + size <= ZC_MAX_MESSAGE)
        memcpy(out->frame + out->length, bytes, size);
    out->length += size;
    return 0;
}

size_t zc_message_encode(const zc_message *message, uint64_t key, char frame[ZC_MAX_MESSAGE]) {
    writer out = {.length = 0};
    out.frame = frame;
    msgpack_packer packer;
    msgpack_packer_init(&packer, &out, append);
    msgpack_pack_array(&packer, FIELD_COUNT);
    msgpack_pack_uint64(&packer, ZC_PROTOCOL_VERSION);
    msgpack_pack_uint64(&packer, key);
    msgpack_pack_uint64(&packer, message->type);
    msgpack_pack_uint64(&packer, message->to);
    msgpack_pack_array(&packer, shapes[message->type].arguments);
    for (size_t i = 0; i < shapes[message->type].arguments; i++)
        msgpack_pack_uint64(&packer, message->words[i]);
    msgpack_pack_bin(&packer, message->size);
    msgpack_pack_bin_body(&packer, message->bytes, message->size);
    return out.length <= ZC_MAX_MESSAGE ? out.length : 0;
}

static bool read_numbers(const msgpack_object *objects, size_t count, uint64_t *numbers) {
    for (size_t i = 0; i < count; i++) {
        if (objects[i].type != MSGPACK_OBJECT_POSITIVE_INTEGER)
            return false;
        numbers[i] = objects[i].via.u64;
    }
    return true;
}

static bool read_fields(const msgpack_object *root, uint64_t key, bool remote, zc_message *message) {
    uint64_t head[FIELD_ARGUMENTS];
    if (root->type != MSGPACK_OBJECT_ARRAY || root->via.array.size != FIELD_COUNT ||
        !read_numbers(root->via.array.ptr, FIELD_ARGUMENTS, head))
        return false;
    if (head[FIELD_VERSION] != ZC_PROTOCOL_VERSION || head[FIELD_KEY] != key ||
        head[FIELD_TYPE] >= ZC_MESSAGE_TYPE_COUNT || head[FIELD_TO] > UINT32_MAX)
        return false;
    const struct shape *shape = &shapes[head[FIELD_TYPE]];
    const msgpack_object *arguments = &root->via.array.ptr[FIELD_ARGUMENTS], *bytes = arguments + 1;
    if ((remote && !shape->remote) || arguments->type != MSGPACK_OBJECT_ARRAY ||
        arguments->via.array.size != shape->arguments || bytes->type != MSGPACK_OBJECT_BIN ||
        (bytes->via.bin.size && !shape->has_bytes))
        return false;
    *message = (zc_message){.type = (zc_message_type)head[FIELD_TYPE],
                            .to = (uint32_t)head[FIELD_TO],
                            .bytes = bytes->via.bin.size ? bytes->via.bin.ptr : "",
                            .size = bytes->via.bin.size};
    return read_numbers(arguments->via.array.ptr, shape->arguments, message->words);
}

bool zc_message_decode(const char *frame, size_t size, uint64_t key, bool remote, zc_message *message) {
    if (size > ZC_MAX_MESSAGE)
        return false;
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    size_t used = 0;
    bool good = msgpack_unpack_next(&unpacked, frame, size, &used) == MSGPACK_UNPACK_SUCCESS && used == size &&
                read_fields(&unpacked.data, key, remote, message);
    msgpack_unpacked_destroy(&unpacked);
    return good;
}
