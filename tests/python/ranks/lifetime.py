"""How engines end: by a signal, in the script's own handler, or by being dropped. See twins.py for the arguments."""

import gc
import os
import signal
import sys
import time

import pytest
import torch
import zerocast
from twins import Twins, checks_in, common_folder, run


def on_signal(folder, **more):
    return {"zerocast": {"checkpoint": {"on_signal": str(folder), **more}}}


def check_a_signal_to_one_rank_saves_at_the_end_of_the_window(stage):
    with common_folder() as folder:
        heard, twins = [], Twins(stage, accumulation=2, **on_signal(folder, signal="SIGUSR1", background=True))
        former = signal.signal(signal.SIGUSR1, lambda *_: heard.append(os.listdir(folder)))
        twins.train(2)
        if zerocast.get_rank() == 1:
            signal.raise_signal(signal.SIGUSR1)
        twins.train(1).backward()
        with pytest.raises(SystemExit, match="75"):
            twins.engine.step()
        twins.plain_optimizer.step()
        twins.drop_plain_window()
        assert [*map(sorted, heard)] == [["global_step2", "latest", "zero_to_fp32.py"]] * zerocast.get_rank()
        twins.engine.module.table.weight.data.zero_()
        twins.engine.load_checkpoint(folder)
        twins.finish()
        signal.signal(signal.SIGUSR1, former)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def small_engine(config=None, scheduler=None, stage=0):
    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}} | (config or {})
    if stage == 3:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    optimizer = torch.optim.AdamW(model.parameters())
    return zerocast.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def learn(engine):
    engine.backward(engine(torch.ones(4)).sum())


def check_after_the_optimizers_own_step_the_scheduler_steps_first():
    with common_folder() as folder:
        engine = small_engine(on_signal(folder), lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1))
        signal.raise_signal(signal.SIGTERM)
        learn(engine)
        engine.optimizer.step()
        engine.lr_scheduler.step()
        with pytest.raises(SystemExit):
            learn(engine)
        engine.lr_scheduler.step()
        engine.load_checkpoint(folder)
        assert (engine.global_steps, engine.lr_scheduler.last_epoch) == (1, 1)
        engine.destroy()


def check_each_engine_is_saved_and_no_other_runs_tag_is_in_the_way():
    with common_folder() as folder:
        other, first, second = (small_engine(on_signal(folder) if number else {}) for number in range(3))
        other.save_checkpoint(folder, "global_step1")
        signal.raise_signal(signal.SIGTERM)
        learn(first)
        with pytest.raises(SystemExit):
            first.step()
        assert "global_step1-" in first.load_checkpoint(folder)[0]
        assert second.load_checkpoint(folder / "engine-2")[0].endswith("global_step0")
        for engine in (other, first, second):
            engine.destroy()


def check_a_pipeline_saves_after_its_batch():
    with common_folder() as folder:
        layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
        model = zerocast.pipe.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
        config = {"train_micro_batch_size_per_gpu": 1, "train_batch_size": 2, "optimizer": {"type": "AdamW"}}
        engine = zerocast.initialize(model=model, config=config | on_signal(folder))[0]
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            engine.train_batch(iter([(torch.ones(1, 4),) * 2] * 2))
        engine.load_checkpoint(folder)
        assert (engine.global_steps, engine.micro_steps) == (1, 2)
        engine.destroy()


def check_a_folder_that_cannot_be_saved_to_is_refused_at_the_start():
    with pytest.raises(ValueError, match="on_signal names /proc/none, which cannot be made"):
        small_engine(on_signal("/proc/none"))
    with pytest.raises(ValueError, match="signal needs a folder"):
        small_engine(on_signal("", signal="SIGUSR1"))


def check_the_scripts_own_handler_may_save_wherever_the_ranks_are(stage):
    with common_folder() as folder:
        twins, saved = Twins(stage), []

        def save(*_):
            twins.engine.save_checkpoint(folder)
            saved.append(twins.engine.global_steps)

        former, pids = signal.signal(signal.SIGUSR2, save), zerocast.all_gather(os.getpid())
        twins.train(1)
        if zerocast.get_rank() == 1:  # a slow batch, while rank 0 waits within a call
            time.sleep(0.2)
            for pid in pids:
                os.kill(pid, signal.SIGUSR2)
        twins.train(1)
        assert saved == [1]
        hook = twins.model.table.weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR2) or saved.append(0))
        twins.train(1)
        hook.remove()
        assert saved in ([1, 0, 2], [1, 0, 3])
        twins.finish()
        signal.signal(signal.SIGUSR2, former)


def check_a_postponed_handler_runs_without_a_further_call():
    engine, former = small_engine(), signal.signal(signal.SIGUSR2, lambda *_: sys.exit(9))
    engine.module.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR2))
    with pytest.raises(SystemExit, match="9"):
        engine(torch.ones(4))
        time.sleep(600)
    engine.destroy()
    signal.signal(signal.SIGUSR2, former)


def engines():
    return len(zerocast.world.current().rendezvous.members)


def check_dropped_engines_are_freed_unless_some_rank_holds_a_part(stage):
    twins, views = Twins(stage).train(1), []
    gc.freeze()  # or most of the time would go into PyTorch's own objects
    held = [small_engine(stage=stage).optimizer, small_engine(stage=stage).module.weight]
    held += [small_engine(stage=stage).module][: zerocast.get_rank()]
    for _ in range(5):
        learn(engine := small_engine(stage=stage))
        engine.step()
        views.append((engine.module.bias.view(2, 2).detach(), engine.module.bias.view(2, 2).detach().clone()))
    assert engines() == 1 + 3 + 2
    assert all(torch.equal(*pair) for pair in views)
    twins.train(1)
    assert all(its.weight.isfinite().all() for its in held[2:])
    del held, engine
    small_engine().destroy()
    assert engines() == 1
    gc.unfreeze()
    twins.finish()


CHECKS = checks_in(globals())
if __name__ == "__main__":
    run(CHECKS)
