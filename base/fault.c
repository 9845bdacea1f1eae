#include "base/fault.h"

#include <errno.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

zc_status zc_fault_open(zc_fault *fault) {
    atomic_flag_clear(&fault->claimed);
    fault->status = ZC_OK;
    fault->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return fault->event_fd < 0 ? ZC_FAIL(ZC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno)) : ZC_OK;
}

void zc_fault_close(zc_fault *fault) {
    if (fault->event_fd >= 0)
        close(fault->event_fd);
}

void zc_fault_clear(zc_fault *fault) {
    fault->status = ZC_OK;
    eventfd_read(fault->event_fd, &(eventfd_t){0});
    atomic_flag_clear(&fault->claimed);
}

void zc_fault_raise(zc_fault *fault, zc_status status, const char *format, ...) {
    if (atomic_flag_test_and_set(&fault->claimed)) {
        /* The caller counts on a raised fault, and the winner has only a sentence to finish. */
        while (!zc_fault_raised(fault))
            sched_yield();
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->sentence, sizeof fault->sentence, format, arguments);
    va_end(arguments);
    fault->status = status;
    eventfd_write(fault->event_fd, 1);
}

zc_status zc_fault_check(const zc_fault *fault) {
    zc_status status = fault->status;
    return status == ZC_OK ? ZC_OK : ZC_FAIL(status, "%s", fault->sentence);
}
