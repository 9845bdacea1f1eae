#include "transport/p2p.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>

enum { VERDICT_WAIT_MS = 3000 };

void zc_p2p_fail(zc_fault *fault, const char *format, ...) {
    char sentence[ZC_FAULT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    poll(&(struct pollfd){.fd = fault->event_fd, .events = POLLIN}, 1, VERDICT_WAIT_MS);
    zc_fault_raise(fault, zc_fault_loss(fault, ZC_ERR_PEER), "%s", sentence);
}
