/* For a build without libfabric's headers. */
#include "transport/fabric/open.h"

zc_status zc_fabric_open(const zc_fabric_options *options, zc_fabric_address **addresses, zc_p2p **p2p) {
    (void)options, (void)addresses, (void)p2p;
    return ZC_FAIL(ZC_ERR_INPUT, "CPU ranks on several nodes need libfabric, and this Zerocast was built without it; "
                                 "install libfabric-dev, and build or install Zerocast again");
}
