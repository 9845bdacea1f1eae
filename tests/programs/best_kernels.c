/* Says whether this CPU's fastest kernels give the plain ones' bits. It is built for other CPUs too. */
#include <stdio.h>

#include "tests/support/kernel_twins.h"

int main(void) {
    const char *culprit = kernel_that_differs(zc_kernels_best());
    printf("%s %s\n", zc_kernels_best()->name, culprit ? culprit : "agrees");
    return culprit != NULL;
}
