"""A script's own collectives in mid-step, with prefetch on. Rank 0 prints the name of each check that passes."""

import functools
import threading

import models
import pytest
import torch
import torch.distributed as dist
import zerocast
from twins import Twins, checks_in, run
from zerocast._library import call

PREFETCH = {"prefetch_bucket_size": 5000}


def mine(offset=0):
    return torch.full([3], float(dist.get_rank() + offset), device=zerocast.world.current().device)


def is_all(values, expected):
    return torch.equal(values.cpu(), torch.full([3], float(expected), device="cpu"))


def train_with(communicate, model=models.Tied, stage=3, in_layers=True):
    """It is called in each layer's forward and backward, between the two, before the step and between micro-batches.
    What it returns says later whether the result is right."""
    verdicts = []

    def once(*_):
        verdicts.append(communicate())

    def loss(its_model, batch):
        result = its_model(batch)
        if its_model is twins.model:
            once()
        return result

    twins = Twins(stage, model, loss=loss, accumulation=2, zero=PREFETCH)
    for layer in twins.model.layers[1:3] if in_layers else ():
        layer.up.register_forward_hook(lambda _, __, output: output.register_hook(once) and once())
    for _ in range(6):  # the later windows replay the schedule
        twins.backward()
        once()
        twins.step()
        once()
    assert [verdict() for verdict in verdicts] == [True] * 6 * (3 + 4 * in_layers)
    twins.check()
    twins.engine.destroy()


def all_reduce(group=None, ranks=None, async_op=False, device=None):
    ranks = ranks or range(dist.get_world_size())
    if dist.get_rank() not in ranks:
        return lambda: True
    work = dist.all_reduce(values := mine().to(device), group=group, async_op=async_op)
    return lambda: (not async_op or work.wait()) and is_all(values, sum(ranks))


def check_blocking_collectives():
    train_with(all_reduce)


def check_asynchronous_collectives():
    train_with(functools.partial(all_reduce, async_op=True))


def check_at_stage_2():
    train_with(functools.partial(all_reduce, async_op=True), stage=2)


def check_a_collective_whose_input_is_dropped_at_once():
    def gather():
        outputs = [mine() for _ in range(dist.get_world_size())]
        work = dist.all_gather(outputs, mine(1), async_op=True)
        mine(100)  # it would take the input's memory
        return lambda: work.wait() and all(is_all(values, rank + 1) for rank, values in enumerate(outputs))

    train_with(gather, in_layers=False)


def check_object_collectives():
    def gather():
        dist.all_gather_object(found := [None] * dist.get_world_size(), {"rank": dist.get_rank()})
        return lambda: found == [{"rank": rank} for rank in range(len(found))]

    train_with(gather)


def pass_along(group=None, device=None):
    rank, values = dist.get_rank(), mine(7).to(device)
    if rank:
        assert dist.recv(values, rank - 1, group) == rank - 1
    if rank + 1 < dist.get_world_size():
        dist.send(values, rank + 1, group)
    return lambda: is_all(values, 7)


def check_sends_and_receives():
    train_with(pass_along)


def exchange(is_ring):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    peers = [(rank + way) % ranks for way in (-1, 1) if is_ring or 0 <= rank + way < ranks]
    found = [mine() for _ in peers]
    operations = [dist.P2POp(dist.isend, mine(), peer) for peer in peers]
    works = dist.batch_isend_irecv(operations + list(map(functools.partial(dist.P2POp, dist.irecv), found, peers)))
    assert all(work.wait() for work in works)
    return lambda: all(map(is_all, found, peers))


def check_batches_in_a_ring():
    train_with(functools.partial(exchange, is_ring=True))


def check_batches_in_a_chain():
    train_with(functools.partial(exchange, is_ring=False))


def check_batches_of_weights():
    twins, rank, ranks = Twins(3, zero=PREFETCH).train(), dist.get_rank(), dist.get_world_size()
    weights, plain = ([layer.up.weight for layer in model.layers] for model in (twins.model, twins.plain))
    sends = [dist.P2POp(dist.isend, its, (rank + 1) % ranks) for its in (weights[0], weights[1].data)]
    receives = [dist.P2POp(dist.irecv, its, (rank - 1) % ranks) for its in (weights[2], weights[3].data)]
    with torch.no_grad():
        assert all(work.wait() for work in dist.batch_isend_irecv(receives + sends))
        plain[2].copy_(plain[0])
        plain[3].copy_(plain[1])
    twins.finish()


def in_groups(memberships, async_op=False, backend=None, **options):
    Twins(0).engine.destroy()  # so that the groups are made within the order too
    groups = [dist.new_group(ranks, backend=backend) for ranks in memberships]
    device = "cpu" if backend else None

    def in_each():
        verdicts = [all_reduce(*its, async_op, device) for its in zip(groups, memberships, strict=True)]
        return lambda: all(verdict() for verdict in verdicts)

    train_with(in_each, **options)


def check_groups_that_leave_a_rank_out():
    in_groups([[0, dist.get_world_size() - 1]])


def check_groups_that_overlap():
    in_groups([[rank, rank + 1] for rank in range(dist.get_world_size() - 1)], async_op=True)


def check_groups_side_by_side():
    in_groups([list(range(first, dist.get_world_size(), 2)) for first in (0, 1)])


def check_groups_on_gloo_while_ranks_take_different_paths():
    in_groups([[0, 1], [1, 2]], backend="gloo", model=models.Wandering, in_layers=False)


def check_collectives_while_ranks_take_different_paths():
    train_with(functools.partial(all_reduce, async_op=True), models.Wandering, in_layers=False)


def gather_alone(twins):
    if dist.get_rank() == 0:
        found, expected = twins.both(lambda model: model(models.batch_for(0, 0)))
        torch.testing.assert_close(found, expected)


def check_a_rank_that_waits_on_the_host_lends_its_shards():
    twins = Twins(3, zero=PREFETCH).train(3)
    gather_alone(twins)
    pair = dist.new_group([0, 1], backend="gloo")
    for async_op in (False, True):
        gather_alone(twins)
        assert all_reduce(pair, [0, 1], async_op, "cpu")()
    gather_alone(twins)
    assert pass_along(dist.new_group(backend="gloo"), "cpu")()
    twins.finish()


def check_a_receive_may_be_posted_long_before_its_send():
    twins, rank, values = Twins(3, zero=PREFETCH).train(), dist.get_rank(), mine().cpu()
    group = dist.new_group(backend="gloo")
    for source in (0, None):
        work = dist.irecv(values.fill_(rank), source, group) if rank == 1 else None
        twins.train(1)
        gather_alone(twins)
        if rank == 0:
            dist.send(values, 1, group)
        if work:
            assert isinstance(work, dist.Work) and work.wait() and work.wait()
            assert work._source_rank() == 0 and is_all(values, 0)
    twins.finish()


def check_another_threads_collectives_pass_by():
    twins, group, verdicts = Twins(3, zero=PREFETCH), dist.new_group(backend="gloo"), []
    thread = threading.Thread(target=lambda: verdicts.extend(all_reduce(group, device="cpu")() for _ in range(20)))
    thread.start()
    twins.train(3)
    thread.join()
    assert verdicts == [True] * 20
    twins.finish()


def check_a_call_that_fails_gives_its_place_up():
    twins = Twins(3, zero=PREFETCH).train()
    with pytest.raises(RuntimeError, match="root rank"):
        dist.broadcast(mine(), group_src=dist.get_world_size())
    twins.finish()


def check_the_packages_own_meeting_travels_with_one_vote():
    twins, all_reduce, asked = Twins(3, zero=PREFETCH, accumulation=2).train(4), call.all_reduce, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "all_reduce", lambda *args: asked.append(args[2:]) or all_reduce(*args))
        twins.train(2)
    assert [(count <= 64, dtype, operation) for count, dtype, operation in asked] == [(True, call.I64, call.MAX)]
    twins.finish()


def check_ranks_that_disagree_are_named():
    twins = Twins(3)
    with pytest.raises(RuntimeError, match=r"rank 0 waits in a save, while rank \d waits in a collective of torch\."):
        all_reduce(async_op=True) if dist.get_rank() else twins.engine.save_checkpoint("never")
    twins.finish()


CHECKS = checks_in(globals())


def names_for(ranks):
    """Groups take three ranks, and so do lists of peers that differ."""
    return [name for name in CHECKS if ranks == 4 or name.startswith(("groups", "batches", "sends")) == (ranks == 3)]


if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
