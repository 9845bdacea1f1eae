"""Jobs of two ranks that go wrong, or may: mishaps.py NAME."""

import os
import signal
import sys
import threading
import time

import models
import pytest
import torch
import torch.distributed as dist
import zerocast

ZERO = {"stage": 3, "param_persistence_threshold": 0, "max_reuse_distance": 0}


def start():
    model = models.Tied()
    engine = zerocast.initialize(model=model, config={"optimizer": {"type": "SGD"}, "zero_optimization": ZERO})[0]
    return engine, models.batch_for(0, engine.global_rank).to(engine.device)


def ctrl_c_in_backward():
    """Rank 0 waits in a hook, for a rank that never comes."""
    engine, batch = start()
    loss = engine(batch)

    def wait(_):
        assert threading.current_thread() is not threading.main_thread()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        zerocast.barrier()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    loss.register_hook(wait)
    time.sleep(60 * engine.global_rank)
    engine.backward(loss)


def failure_during_a_collective():
    """Rank 1's call fails once it has its place. That rank gives up but lingers, so its sockets stay open."""
    values = torch.ones(2, device=start()[0].device)
    if zerocast.get_rank() == 1:
        with pytest.raises(RuntimeError, match="root rank"):
            dist.broadcast(values, group_src=2)
        time.sleep(0.5)
        zerocast.world.current().abort("no data")
        time.sleep(60)
    dist.all_reduce(values, async_op=True).wait()
    print(values.sum().item())


def a_script_that_has_caught_the_failure_goes_on():
    world = start()[0]._state.world
    zerocast.barrier()
    work = dist.irecv(torch.ones(2, device=world.device), 1 - world.rank)
    time.sleep(1)
    world.abort("no data")
    deadline = time.monotonic() + zerocast.watchdog.GRACE_S + 1.5
    while time.monotonic() < deadline:
        time.sleep(0.4)
        time.sleep(0.4)
    print("went on", work.is_completed(), flush=True)
    time.sleep(1)  # or the other's collective would end with this process
    os._exit(0)


def reading_a_sum_that_is_not_awaited():
    engine = start()[0]
    dist.all_reduce(values := torch.ones(2, device=engine.device), async_op=True)
    engine._state.prepare_for_writes()  # a call of the runtime with the script's stream
    print(values + 1)


def two_orders():
    """Of two communicators, chained on one stream. Without an engine, the package does not make the ranks meet."""
    zerocast.init_distributed()
    zerocast.barrier()
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if dist.get_rank() else 1]:
        dist.all_reduce(torch.ones(2, device="cuda"), group=group)


def print_threads():
    zerocast.init_distributed()
    print(zerocast.world.current().threads, torch.get_num_threads())


globals()[sys.argv[1]]()
