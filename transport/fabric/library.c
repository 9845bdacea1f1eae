#include "base/library.h"

#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transport/fabric/session.h"

#define SONAME "libfabric.so.1"
#define OLDEST_VERSION FI_VERSION(1, 11)

bool zc_fabric_parse(const char *host, int port, struct sockaddr_storage *address, size_t *size) {
    char number[ZC_MAX_ADDRESS], service[16];
    struct addrinfo *found;
    snprintf(number, sizeof number, "%.*s", (int)sizeof number - 1, host + (*host == '['));
    number[strcspn(number, "]")] = '\0';
    snprintf(service, sizeof service, "%d", port);
    if (getaddrinfo(number, service, &(struct addrinfo){AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, &found) != 0)
        return false;
    memcpy(address, found->ai_addr, *size = found->ai_addrlen);
    freeaddrinfo(found);
    return true;
}

zc_status zc_fabric_check(const zc_fabric *fabric, ssize_t result, const char *action) {
    if (result >= 0)
        return ZC_OK;
    return ZC_FAIL(ZC_ERR_SYSTEM, "libfabric cannot %s on rank %d: %s%s", action, fabric->options.rank,
                   fabric->library.strerror((int)-result), result == -FI_EMFILE ? "; raise `ulimit -n`" : "");
}

/* The provider is asked for by family alone, since it lists only some of a node's addresses. */
static zc_status find_provider(zc_fabric *fabric) {
    struct sockaddr_storage *own = calloc(1, sizeof *own);
    struct fi_info *hints = fabric->library.dupinfo(NULL);
    size_t size = 0;
    zc_status status = own && hints && (hints->fabric_attr->prov_name = strdup("tcp")) ? ZC_OK : ZC_NO_MEMORY();
    if (status == ZC_OK && !zc_fabric_parse(fabric->options.listens, 0, own, &size))
        status = ZC_FAIL(ZC_ERR_INPUT, "\"%s\" is no address to listen on", fabric->options.listens);
    if (status == ZC_OK) {
        hints->caps = FI_MSG;
        hints->addr_format = own->ss_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
        hints->ep_attr->type = FI_EP_MSG;
        hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
        hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
        int result = fabric->library.getinfo(OLDEST_VERSION, NULL, NULL, 0, hints, &fabric->info);
        if (result)
            status = ZC_FAIL(ZC_ERR_INPUT,
                             "rank %d finds no tcp provider in libfabric (%s); it needs version 1.11 or later, and "
                             "FI_PROVIDER, if that is set, must include tcp",
                             fabric->options.rank, fabric->library.strerror(-result));
    }
    if (status == ZC_OK) {
        free(fabric->info->src_addr);
        fabric->info->src_addr = own;
        fabric->info->src_addrlen = size;
    } else {
        free(own);
    }
    if (hints)
        fabric->library.freeinfo(hints);
    return status;
}

zc_status zc_fabric_load(zc_fabric *fabric) {
#define CALL(name) \
    { "fi_" #name, offsetof(zc_fabric_library, name) }
    static const zc_symbol symbols[] = {CALL(getinfo), CALL(dupinfo), CALL(freeinfo), CALL(fabric), CALL(strerror)};
    /* The PSM libraries, which Debian's build needs, would take over SIGINT and SIGTERM. */
    zc_signal_actions actions;
    zc_signal_actions_save(&actions);
    bool was_loaded = dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD);
    zc_status status = zc_library_load(SONAME, symbols, ZC_COUNT_OF(symbols), &fabric->library);
    if (status == ZC_OK)
        status = find_provider(fabric);
    else
        zc_set_error("CPU ranks on several nodes need libfabric, which Debian and Ubuntu call libfabric1, and Red Hat "
                     "and conda-forge libfabric; rank %d %s",
                     fabric->options.rank, zc_last_error());
    if (!was_loaded)
        zc_signal_actions_restore(&actions);
    return status;
}
