"""A job that recovers, and logs as `zerocast train` does: recovering.py KIND FOLDER STEPS CONFIG."""

import contextlib
import gc
import hashlib
import json
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import torch
import zerocast
from torch import distributed, nn
from zerocast.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

KIND, FOLDER, STEPS, CONFIG = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4])
PACE_S = 0.03  # so that a test can come between two steps


def log(event, **fields):
    if zerocast.get_rank() == 0 and "ZEROCAST_JOIN" not in os.environ:
        with (FOLDER / "log.json").open("a") as file:
            file.write(json.dumps({"event": event, **fields}) + "\n")


def log_members(recovery):
    pids = zerocast.all_gather(os.getpid())
    log("recover" if recovery else "start", pids=pids, checkpoint=recovery and recovery.checkpoint)


def log_end(engine, *more):
    """The hash is of the last checkpoint's weights, and of every rank's buffers."""
    engine.save_checkpoint(FOLDER / "last", "last")
    engine.wait_for_checkpoint()
    buffers = {repr(its) for its in zerocast.all_gather([buffer.tolist() for buffer in engine.module.buffers()])}
    if zerocast.get_rank() == 0:
        weights = {
            name: its.tolist() for name, its in get_fp32_state_dict_from_zero_checkpoint(FOLDER / "last").items()
        }
        digest = hashlib.sha256(repr((sorted(weights.items()), sorted(buffers), more)).encode())
        log("end", weights_hash=digest.hexdigest())
    zerocast.barrier()


def llama():
    # Hundreds of seeds start this script, and most of their time would go to libraries that Transformers can spare.
    if KIND != "under_trainer":
        sys.modules.update(dict.fromkeys(["torchao", "sklearn", "scipy", "accelerate", "torchvision", "PIL"]))
    gc.disable()
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    kind = (
        {"model_type": "mixtral", "num_key_value_heads": 4} if "expert_parallel" in CONFIG else {"model_type": "llama"}
    )
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**kind, **sizes, vocab_size=64, attention_dropout=0.1)
    )
    model.model.layers[0].requires_grad_("frozen" not in sys.argv)
    gc.freeze()
    gc.enable()
    return model


def start(model):
    optimizer = (torch.optim.NAdam if "NAdam" in sys.argv else torch.optim.AdamW)(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return zerocast.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=CONFIG)[0]


def by_numbers():
    """The same on any number of ranks."""
    engine = start(llama())

    def step():
        for number in engine.micro_batches():
            torch.manual_seed(4 * engine.global_steps + number)
            batch = torch.randint(64, (1, 16), device=engine.device)
            engine.backward(engine(batch, labels=batch).loss)
            engine.step()
        distributed.all_reduce(ranks := torch.ones((), device=engine.device))
        assert ranks == engine.world_size

    return engine, step


def close_gloo_and_die_soon():
    """The next collective fails a while before the runtime can know why. On one node, only PyTorch uses TCP."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            if connection.family != socket.AF_UNIX and connection.getpeername():
                connection.shutdown(socket.SHUT_WR)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()


def by_own_state():
    """Each rank has its own buffers, random numbers and place in the data. It keeps a group from before."""
    torch.manual_seed(0)
    engine = start(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1)))
    torch.manual_seed(engine.global_rank)
    random.seed(engine.global_rank)
    pair = distributed.new_subgroups(2)[0]
    engine.recovery_state["seen"] = 0
    is_first_rank_1 = engine.global_rank == 1 and "ZEROCAST_JOIN" not in os.environ

    def step():
        for _ in range(engine.gradient_accumulation_steps()):
            engine.recovery_state["seen"] += 1
            batch = torch.randn(4, 8, device=engine.device) + random.random() + engine.recovery_state["seen"] / 100
            if "hangs_up" in sys.argv and engine.global_steps == 3 and is_first_rank_1:
                close_gloo_and_die_soon()
            distributed.all_reduce(batch, group=pair)
            engine.backward(engine(batch).square().mean())
            engine.step()

    return engine, step


def by_loader():
    """Each step is an epoch, in which the ranks must see every sample once."""
    model = nn.Linear(1, 1)
    engine, _, loader, _ = zerocast.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        training_data=torch.arange(4.0)[:, None],
        config=CONFIG,
    )

    def step():
        seen = []
        for batch in loader:
            seen.append(batch.item())
            engine.backward(engine(batch).sum())
            engine.step()
        assert sorted(its for part in zerocast.all_gather(seen) for its in part) == [0, 1, 2, 3]

    return engine, step


def in_pipeline():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]
    engine = start(zerocast.PipelineModule(layers, num_stages=2, loss_fn=nn.functional.mse_loss))

    def step():
        seeds = [4 * engine.global_steps + number for number in engine.micro_batches()]
        batches = [torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        engine.train_batch(iter([(inputs, labels) for inputs, labels in batches]))

    return engine, step


def run_loop(engine, step):
    recovery = None
    while True:
        try:
            log_members(recovery)
            while engine.global_steps < STEPS:
                step()
                log("step", step=engine.global_steps)
                if "saves" in sys.argv and engine.global_steps % 4 == 0:
                    engine.save_checkpoint(FOLDER / "out")
                time.sleep(PACE_S)
            return log_end(engine)
        except zerocast.RecoveryNeeded:
            recovery = engine.recover()


def under_trainer():
    """Nothing in it but the log knows of recoveries."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Log(TrainerCallback):
        pids = None

        def on_step_end(self, args, state, control, **_):
            if self.pids != (pids := zerocast.all_gather(os.getpid())):
                log("recover" if state.global_step > 1 else "start", pids=pids, checkpoint=None)
            self.pids = pids
            log("step", step=state.global_step)
            time.sleep(PACE_S)

    arguments = TrainingArguments(
        FOLDER / "out",
        deepspeed=CONFIG | {"train_batch_size": "auto", "gradient_accumulation_steps": "auto"},
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=3,
        eval_strategy="epoch",
        save_steps=7,
        disable_tqdm=True,
        use_cpu=True,
    )
    model = llama()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (36, 16))]
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=[Log()])
    trainer.train()
    losses = [(its["step"], its.get("loss"), its.get("eval_loss")) for its in trainer.state.log_history]
    # After a fall-back, as after any resume, the first loss that is logged is the mean since the checkpoint.
    log_end(trainer.model_wrapped, "saves" not in sys.argv and losses)


if KIND == "under_trainer":
    under_trainer()
else:
    run_loop(*globals()[KIND]())
