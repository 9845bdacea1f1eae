"""One rank of a PyTorch run. It takes the flags of `zerocast train` that matter, and writes the same log."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
import torch_pipelines
from gpt2 import SHAPES, Gpt2
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]
# An engine that can save adds a function here. It returns a function that waits for the disk.
SAVERS: list[Callable[[str], Callable[[], object]]] = []


def plain_step(wrapped: nn.Module, autocast: bool) -> Step:
    """PyTorch at its best, with a fused AdamW."""
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr=1e-3, weight_decay=0, fused=True)

    def save(folder: str) -> Callable[[], object]:
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.checkpoint.state_dict_saver import async_save

        saving: Any = async_save(
            dict(zip(("model", "optimizer"), get_state_dict(wrapped, optimizer), strict=True)), checkpoint_id=folder
        )
        return lambda: saving.result()

    SAVERS.append(save)

    def step(text: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss: Tensor = wrapped(text)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(wrapped.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp(model: Gpt2, flags: argparse.Namespace) -> Step:
    distributed.init_process_group("gloo")
    return plain_step(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), flags.bf16)


def fsdp2(model: Gpt2, flags: argparse.Namespace) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (*model.h, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if flags.bf16 else None))
    return plain_step(model, autocast=False)


def alone(model: Gpt2, flags: argparse.Namespace) -> Step:
    """Forward and backward, and nothing else, in the fastest way: gradients are dropped as they come, and the
    allocator keeps their memory."""
    importlib.import_module("zerocast.allocator").keep_freed_memory()
    model.to(torch.bfloat16 if flags.bf16 else torch.float32)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))

    def step(text: Tensor) -> Tensor:
        loss: Tensor = model(text)
        loss.backward()
        return loss

    return step


def like_deepspeed(model: Gpt2, flags: argparse.Namespace) -> Step:
    """The same lines for DeepSpeed and for Zerocast."""
    zero: dict[str, object] = {"stage": flags.stage, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e6}
    if flags.no_reuse:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": SHAPES[flags.model].micro_batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": flags.bf16},
        "zero_optimization": zero,
        "zerocast": {"checkpoint": {"background": bool(flags.save)}},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0, fused=True)
    if flags.nvme:
        # DeepSpeed overlaps its swapping only when asked, and only between sub-groups.
        overlapped = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16} if flags.pipelined else {}
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": flags.nvme, "pin_memory": False} | overlapped
        zero["sub_group_size"] = 1e7
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0}}
    engine, *_ = importlib.import_module(flags.engine).initialize(
        model=model, model_parameters=model.parameters(), optimizer=None if flags.nvme else optimizer, config=config
    )

    def save(folder: str) -> Callable[[], object]:
        engine.save_checkpoint(folder)
        return getattr(engine, "wait_for_checkpoint", lambda: None)

    SAVERS.append(save)

    def step(text: Tensor) -> Tensor:
        loss: Tensor = engine(text)
        engine.backward(loss)
        engine.step()
        if flags.save and flags.engine == "zerocast":
            # Its update goes on after `step`. A read waits for it, so that it does not count as the save's pause.
            importlib.import_module("zerocast.utils").safe_get_full_fp32_param([*model.parameters()][-1])
        return loss

    return step


ENGINES = {"alone": alone, "ddp": ddp, "fsdp2": fsdp2, "deepspeed": like_deepspeed, "zerocast": like_deepspeed}
ENGINES |= {"zerocast-pipeline": torch_pipelines.in_zerocast, "torch-pipeline": torch_pipelines.in_torch}


def time_a_save(folder: Path) -> float:
    """The seconds for which training stands still."""
    distributed.barrier()
    start = time.perf_counter()
    finish = SAVERS[0](str(folder))
    pause = torch.tensor(time.perf_counter() - start)
    finish()
    distributed.all_reduce(pause, distributed.ReduceOp.MAX)
    if distributed.get_rank() == 0:
        shutil.rmtree(folder)
    return pause.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", choices=SHAPES, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--stage", type=int, default=0)
    parser.add_argument("--no-reuse", action="store_true", help="stage 3 keeps no weight between its uses")
    parser.add_argument("--schedule", help="of a pipeline")
    parser.add_argument("--nvme", help="a folder for the optimizer")
    parser.add_argument("--save", type=Path, help="time a save to this folder after each step, instead of the step")
    parser.add_argument("--pipelined", action="store_true")
    parser.add_argument("--log-json", type=Path, required=True)
    flags = parser.parse_args()

    if "RANK" not in os.environ:  # under mpirun; DeepSpeed would need mpi4py to find this out
        for name, theirs in {
            "RANK": "RANK",
            "WORLD_SIZE": "SIZE",
            "LOCAL_RANK": "LOCAL_RANK",
            "LOCAL_SIZE": "LOCAL_SIZE",
        }.items():
            os.environ[name] = os.environ[f"OMPI_COMM_WORLD_{theirs}"]
        os.environ["MASTER_PORT"] = "29500"
        torch.set_num_threads(1)
    shape, rank = SHAPES[flags.model], int(os.environ["RANK"])
    torch.manual_seed(0)
    model = Gpt2(shape)
    start = time.perf_counter()
    step = ENGINES[flags.engine](model, flags)
    events: list[dict[str, object]] = [{"event": "start", "start_ms": 1000 * (time.perf_counter() - start)}]
    del model  # a pipeline keeps only its own layers
    windows = torch.tensor(list(flags.data.read_bytes())).unfold(0, shape.sequence + 1, 1)
    torch.manual_seed(1 if flags.schedule else 1 + rank)
    for number in range(1, flags.steps + 1):
        start = time.perf_counter()
        loss = step(windows[torch.randint(len(windows), (shape.micro_batch,))]).item()
        seconds = time_a_save(flags.save / str(number)) if flags.save else time.perf_counter() - start
        events.append({"event": "step", "step": number, "loss": loss, "step_ms": 1000 * seconds})
    if rank == 0:
        flags.log_json.write_text("".join(json.dumps(event) + "\n" for event in events))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
