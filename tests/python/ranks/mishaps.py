"""Jobs of two ranks that go wrong, or may: mishaps.py NAME."""

import os
import signal
import sys
import threading
import time

import models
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
    """Rank 1 gives up but lingers, so its sockets stay open."""
    values = torch.ones(2, device=start()[0].device)
    if zerocast.get_rank() == 1:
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


def in_mid_step(collective):
    engine, batch = start()
    for layer in engine.module.layers:
        layer.register_forward_hook(lambda _, __, output: collective(output.detach().clone()) and None)
    for _ in range(3):
        engine.backward(engine(batch))
        engine.step()


def asynchronous_collectives():
    works = []
    in_mid_step(lambda values: works.append(dist.all_reduce(values, async_op=True)))
    for work in works:
        work.wait()


def sends_and_receives():
    in_mid_step(lambda values: dist.recv(values, 0) if dist.get_rank() else dist.send(values, 1))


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
