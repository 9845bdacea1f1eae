#include "actors/supervisor/roll.h"

#include <stdlib.h>
#include <string.h>

#include "actors/supervisor/nodes.h"

zc_status zc_roll_open(zc_roll *roll, const zc_card *first) {
    *roll = (zc_roll){calloc((size_t)first->world_size, sizeof *first), 1, 1};
    if (!roll->cards)
        return ZC_NO_MEMORY();
    roll->cards[0] = *first;
    return ZC_OK;
}

static zc_status check_membership(const zc_card *first, const zc_card *card) {
    const char *difference = card->secret != first->secret     ? "has another ZEROCAST_JOB_KEY"
                             : card->job != first->job         ? "belongs to another job"
                             : card->attempt != first->attempt ? "belongs to another attempt of the job"
                                                               : NULL;
    return difference
               ? ZC_FAIL(ZC_ERR_PEER, "rank %d (process %lld on %s) %s than rank 0 (process %lld on %s)", card->rank,
                         (long long)card->pid, card->host, difference, (long long)first->pid, first->host)
               : ZC_OK;
}

zc_status zc_roll_admit(zc_roll *roll, const zc_message *hello, int *rank) {
    const zc_card *first = &roll->cards[0];
    zc_card card = {{0}};
    memcpy(&card, hello->bytes, hello->size < sizeof card ? hello->size : sizeof card);
    card.version[sizeof card.version - 1] = card.host[sizeof card.host - 1] = card.address[sizeof card.address - 1] =
        '\0';
    if (hello->size != sizeof card || strcmp(card.version, first->version) != 0)
        return ZC_FAIL(ZC_ERR_INPUT, "the versions differ: rank %llu has Zerocast %s, and rank 0 has %s",
                       (unsigned long long)hello->hello.rank, card.version, first->version);
    ZC_TRY(check_membership(first, &card));
    if (card.world_size != first->world_size || card.rank < 0 || card.rank >= card.world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "rank %d has a world size of %d, but rank 0 has %d", card.rank, card.world_size,
                       first->world_size);
    const zc_card *rival = &roll->cards[card.rank];
    if (rival->world_size && card.rank && rival->nonce == card.nonce) {
        *rank = card.rank;
        return ZC_OK;
    }
    if (rival->world_size)
        return ZC_FAIL(ZC_ERR_INPUT, "processes %lld on %s and %lld on %s both claim rank %d", (long long)rival->pid,
                       rival->host, (long long)card.pid, card.host, card.rank);
    if (card.has_gpu != first->has_gpu)
        return ZC_FAIL(ZC_ERR_INPUT, "of ranks 0 and %d, one runs on a GPU and the other on the CPU", card.rank);
    roll->cards[ *rank = card.rank] = card;
    roll->present++;
    return ZC_OK;
}

zc_status zc_roll_close(zc_roll *roll) {
    ZC_TRY(zc_nodes_find(roll->cards, roll->present));
    roll->node_size = zc_nodes_common_size(roll->cards, roll->present);
    return ZC_OK;
}

void zc_roll_welcome(const zc_roll *roll, int rank, zc_welcome *welcome) {
    const zc_card *own = &roll->cards[rank];
    welcome->node_size = roll->node_size;
    welcome->local_rank = own->local_rank;
    welcome->local_size = own->local_size;
    welcome->mask_sharers = own->mask_sharers;
    welcome->quota_sharers = own->quota_sharers;
    for (int link = 0; link < zc_link_count(roll->present); link++) {
        welcome->before[link] = roll->cards[(rank + roll->present - (1 << link)) % roll->present];
        welcome->after[link] = roll->cards[(rank + (1 << link)) % roll->present];
    }
}
