"""What can be done to a Trainer to bring out a missing wait or a hang. Each takes the trainer before it trains."""

import contextlib
import itertools
import os
import random
import signal
import time

import this_gpu
import torch
from transformers import TrainerCallback


def in_both_passes(trainer, action):
    """Calls it within each layer, where the weights have been gathered and are about to be read."""

    def watch_output(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: action())

    for layer in trainer.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: action())
        layer.mlp.register_forward_hook(watch_output)


def delays(trainer):
    """The stream falls behind the host, or the host behind the other rank."""
    draws = random.Random(this_gpu.RANK)

    def delay():
        if draws.random() < 0.8:
            torch.cuda._sleep(draws.randrange(2_000_000, 16_000_000))  # cycles, so 1 to 8 ms
        else:
            time.sleep(draws.uniform(0, 0.01))

    in_both_passes(trainer, delay)


@contextlib.contextmanager
def on_side_stream():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


def side_stream(trainer):
    """Micro-batches take turns: all on a side stream, none of it, or the forward alone, whose backward then follows."""
    turns, step, compute_loss = (
        itertools.cycle(["step", "nothing", "forward"]),
        trainer.training_step,
        trainer.compute_loss,
    )

    def training_step(*args, **kwargs):
        turn = next(turns)
        trainer.compute_loss = on_side_stream()(compute_loss) if turn == "forward" else compute_loss
        return (on_side_stream()(step) if turn == "step" else step)(*args, **kwargs)

    trainer.training_step = training_step


def all_reduces(trainer):
    """As a layer with statistics over all ranks makes them, some blocking and some not."""
    numbers, pending = itertools.count(), []

    def all_reduce():
        number = next(numbers)
        values = torch.full([1024], float(number + this_gpu.RANK), device=this_gpu.DEVICE)
        pending.append((number, values, torch.distributed.all_reduce(values, async_op=number % 2 == 1)))

    class CheckSums(TrainerCallback):
        def on_step_end(self, *_, **__):
            assert pending, "no all-reduce was made"
            while pending:
                number, values, work = pending.pop()
                if work:
                    work.wait()
                assert (values == sum(range(number, number + this_gpu.RANKS))).all(), f"all-reduce {number} is wrong"

    in_both_passes(trainer, all_reduce)
    trainer.add_callback(CheckSums)


def killed(trainer):
    """In the second step's first layer, while rank 0 has gathers ahead of it."""

    def die():
        if this_gpu.RANK == 1 and trainer.state.global_step == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    in_both_passes(trainer, die)


def killed_outside(trainer):
    """While rank 0 waits for an all-reduce of PyTorch's, and not in any call of ours."""

    class Die(TrainerCallback):
        def on_step_end(self, *_, **__):
            if this_gpu.RANK == 1:
                time.sleep(2)
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.all_reduce(values := torch.ones(1, device=this_gpu.DEVICE), async_op=True).wait()
            values.item()

    trainer.add_callback(Die)


BY_NAME = {
    "delays": delays,
    "side-stream": side_stream,
    "all-reduces": all_reduces,
    "killed": killed,
    "killed-outside": killed_outside,
}
