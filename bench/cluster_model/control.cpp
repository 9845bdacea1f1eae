/* Stand-ins for what an event loop waits on: ZeroMQ's sockets, and eventfds. Nothing reaches a real network. */
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <map>
#include <sys/eventfd.h>
#include <utility>
#include <zmq.h>

#include "bench/cluster_model/machine.hpp"
#include "bench/cluster_model/seams.h"

using namespace model;

namespace {

struct Frame {
    std::string bytes;
    bool has_more;
};

struct Socket {
    int rank, type, descriptor = -1;
    bool is_between_ranks = false;
    Socket *peer = nullptr, *monitor = nullptr;
    std::deque<Frame> inbox;
    std::vector<Frame> unsent;  /* until there is a peer */
    bool has_addressee = false; /* a ROUTER has been given the first frame of a message */
};

/* An eventfd, or the descriptor of a socket. */
struct Descriptor {
    int rank;
    Socket *socket;
    eventfd_t count;
};

struct Poll {
    Thread *thread;
    zmq_pollitem_t *items;
    int count;
};

} // namespace

/* Above all real descriptors. */
constexpr int FIRST_DESCRIPTOR = 1 << 30;

static std::vector<Descriptor> descriptors;
static std::map<std::string, Socket *> listeners;
static std::multimap<std::string, Socket *> callers; /* that came before their listener */
static std::deque<std::vector<Poll>> polls;          /* of each rank */

static std::vector<Poll> &polls_of(int rank) {
    if ((size_t)rank >= polls.size())
        polls.resize((size_t)rank + 1);
    return polls[(size_t)rank];
}

static int add_descriptor(Descriptor descriptor) {
    descriptors.push_back(descriptor);
    return FIRST_DESCRIPTOR + (int)descriptors.size() - 1;
}

static Descriptor &descriptor_of(int fd) {
    if (fd < FIRST_DESCRIPTOR)
        fail("the runtime waits on a real descriptor, which has no simulated time");
    return descriptors[(size_t)(fd - FIRST_DESCRIPTOR)];
}

static bool is_ready(const zmq_pollitem_t &item) {
    if (item.socket || item.fd < 0)
        return item.socket && !((Socket *)item.socket)->inbox.empty();
    const Descriptor &its = descriptor_of(item.fd);
    return its.socket ? !its.socket->inbox.empty() : its.count > 0;
}

static void wake_pollers(int rank, Time delay) {
    for (const Poll &poll : polls_of(rank))
        if (poll.thread != this_thread() && std::any_of(poll.items, poll.items + poll.count, is_ready))
            wake(poll.thread, delay);
}

static void deliver(Socket *from, Socket *to, Frame frame) {
    if (to->type == ZMQ_ROUTER)
        to->inbox.push_back({std::string((const char *)&from, sizeof from), true});
    to->inbox.push_back(std::move(frame));
}

/* The time of a message between ranks includes its sending, and the wake-up of its reader. */
static void send(Socket *from, Frame frame) {
    Socket *to = from->peer;
    if (!to) {
        from->unsent.push_back(std::move(frame));
    } else if (!from->is_between_ranks) {
        deliver(from, to, std::move(frame));
        wake_pollers(to->rank, ticks(costs.wake_up));
    } else {
        counts_of(from->rank).messages++;
        after(ticks(node_of(from->rank) == node_of(to->rank) ? costs.near_message : costs.far_message),
              [from, to, frame = std::move(frame)]() mutable {
                  deliver(from, to, std::move(frame));
                  wake_pollers(to->rank, 0);
              });
    }
}

static void link(Socket *caller, Socket *listener) {
    caller->peer = listener;
    if (listener->type == ZMQ_PAIR)
        listener->peer = caller;
    for (Socket *end : {caller, listener})
        for (Frame &frame : std::exchange(end->unsent, {}))
            send(end, std::move(frame));
    if (caller->monitor) {
        uint16_t event = ZMQ_EVENT_HANDSHAKE_SUCCEEDED;
        send(caller->monitor, {std::string((const char *)&event, sizeof event), true});
        send(caller->monitor, {"", false});
    }
}

static void listen_at(const std::string &endpoint, Socket *listener) {
    listeners[endpoint] = listener;
    for (auto early = callers.find(endpoint); early != callers.end(); early = callers.find(endpoint)) {
        link(early->second, listener);
        callers.erase(early);
    }
}

static bool is_remote(const char *endpoint) {
    return strncmp(endpoint, "inproc:", strlen("inproc:")) != 0;
}

static Frame *&frame_of(const zmq_msg_t *message) {
    return *(Frame **)message;
}

extern "C" {

void model_forward_endpoint(const char *outer, const char *inner) {
    listen_at(outer, listeners.at(inner));
}

int __real_close(int fd);

int __wrap_close(int fd) {
    return fd < FIRST_DESCRIPTOR ? __real_close(fd) : 0;
}

bool __real_zc_mailbox_put(void *mailbox, const void *message);

bool __wrap_zc_mailbox_put(void *mailbox, const void *message) {
    spend(costs.own_message);
    return __real_zc_mailbox_put(mailbox, message);
}

int __wrap_eventfd(unsigned count, int) {
    return add_descriptor({this_rank(), nullptr, count});
}

int __wrap_eventfd_write(int fd, eventfd_t count) {
    descriptor_of(fd).count += count;
    wake_pollers(descriptor_of(fd).rank, ticks(costs.wake_up));
    return 0;
}

int __wrap_eventfd_read(int fd, eventfd_t *count) {
    *count = std::exchange(descriptor_of(fd).count, 0);
    errno = EAGAIN;
    return *count ? 0 : -1;
}

int zmq_poll(zmq_pollitem_t *items, int count, long milliseconds) {
    if (milliseconds && std::none_of(items, items + count, is_ready)) {
        std::vector<Poll> &ours = polls_of(this_rank());
        ours.push_back({this_thread(), items, count});
        wait(milliseconds < 0 ? NEVER : now() + ticks((double)milliseconds / 1000));
        ours.erase(std::find_if(ours.begin(), ours.end(), [](const Poll &its) { return its.thread == this_thread(); }));
    }
    int ready = 0;
    for (zmq_pollitem_t *item = items; item < items + count; item++) {
        item->revents = is_ready(*item) ? ZMQ_POLLIN : 0;
        ready += item->revents != 0;
    }
    return ready;
}

void *zmq_ctx_new() {
    return &listeners;
}

int zmq_ctx_term(void *) {
    return 0;
}

void *zmq_socket(void *, int type) {
    return new Socket{this_rank(), type};
}

/* A socket stays, since messages may still be on their way to it. */
int zmq_close(void *) {
    return 0;
}

int zmq_setsockopt(void *, int, const void *, size_t) {
    return 0;
}

int zmq_getsockopt(void *handle, int option, void *value, size_t *) {
    Socket *socket = (Socket *)handle;
    if (option != ZMQ_FD)
        fail("ZeroMQ's option %d has no stand-in", option);
    if (socket->descriptor < 0)
        socket->descriptor = add_descriptor({socket->rank, socket, 0});
    *(int *)value = socket->descriptor;
    return 0;
}

int zmq_bind(void *socket, const char *endpoint) {
    ((Socket *)socket)->is_between_ranks = is_remote(endpoint);
    listen_at(endpoint, (Socket *)socket);
    return 0;
}

int zmq_connect(void *handle, const char *endpoint) {
    Socket *socket = (Socket *)handle;
    socket->is_between_ranks = is_remote(endpoint);
    if (auto found = listeners.find(endpoint); found != listeners.end())
        link(socket, found->second);
    else
        callers.emplace(endpoint, socket);
    return 0;
}

int zmq_socket_monitor(void *handle, const char *endpoint, int) {
    Socket *&monitor = ((Socket *)handle)->monitor;
    monitor = endpoint ? (Socket *)zmq_socket(nullptr, ZMQ_PAIR) : nullptr;
    return endpoint ? zmq_bind(monitor, endpoint) : 0;
}

int zmq_send(void *handle, const void *bytes, size_t size, int flags) {
    Socket *socket = (Socket *)handle;
    if (socket->type == ZMQ_ROUTER && (socket->has_addressee = !socket->has_addressee)) {
        memcpy(&socket->peer, bytes, sizeof socket->peer);
        return (int)size;
    }
    send(socket, {std::string((const char *)bytes, size), (flags & ZMQ_SNDMORE) != 0});
    return (int)size;
}

int zmq_msg_init(zmq_msg_t *message) {
    frame_of(message) = new Frame{};
    return 0;
}

int zmq_msg_init_data(zmq_msg_t *message, void *bytes, size_t size, zmq_free_fn *release, void *context) {
    frame_of(message) = new Frame{std::string((const char *)bytes, size)};
    release(bytes, context);
    return 0;
}

int zmq_msg_close(zmq_msg_t *message) {
    delete std::exchange(frame_of(message), nullptr);
    return 0;
}

int zmq_msg_send(zmq_msg_t *message, void *socket, int flags) {
    int size = zmq_send(socket, zmq_msg_data(message), zmq_msg_size(message), flags);
    zmq_msg_close(message);
    return size;
}

int zmq_msg_recv(zmq_msg_t *message, void *socket, int) {
    std::deque<Frame> &inbox = ((Socket *)socket)->inbox;
    if (inbox.empty()) {
        errno = EAGAIN;
        return -1;
    }
    *frame_of(message) = std::move(inbox.front());
    inbox.pop_front();
    return (int)zmq_msg_size(message);
}

void *zmq_msg_data(zmq_msg_t *message) {
    return frame_of(message)->bytes.data();
}

size_t zmq_msg_size(const zmq_msg_t *message) {
    return frame_of(message)->bytes.size();
}

int zmq_msg_more(const zmq_msg_t *message) {
    return frame_of(message)->has_more;
}

void model_count_vote_message() {
    counts_of(this_rank()).vote_messages++;
}
}
