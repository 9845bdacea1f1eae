"""Each case at each stage against one plain process. Rank 0 prints a JSON object of their errors."""

import json

import imports
import models
import torch
import zerocast
from torch import optim
from zerocast.utils import safe_get_full_fp32_param

STEPS = 10


def adamw(model):
    return optim.AdamW(zerocast.decay_groups(model, 0.1), lr=3e-3, eps=1e-5)


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def one_cycle(optimizer):
    return optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS + 1)


CASES = {
    "tied weights": {},
    "frozen weights": {"model": models.lora},
    "buffers": {"model": models.Buffered},
    "skipped and repeated layers": {"model": models.Wandering},
    "idle experts as units": {
        "model": lambda: models.Tied(models.Mixture),
        "classes": ["Mixture", "Layer"],
        "optimizer": sgd,
    },
    "varying backward calls": {"backwards": lambda step: 1 + step % 3, "optimizer": sgd},
    "checkpoints": {"model": lambda: models.Checkpointed(False), "forwards": 2},
    "reentrant checkpoints": {"model": lambda: models.Checkpointed(True), "forwards": 2},
    "in-place outputs": {"model": models.InPlace},
    "a frozen reference": {"reference": True},
    "accumulation": {"accumulation": 3, "optimizer": sgd},
    "Adam on a schedule": {
        "optimizer": lambda m: optim.Adam(m.parameters(), weight_decay=0.1, eps=1e-5),
        "scheduler": one_cycle,
    },
    "SGD on a schedule": {"optimizer": sgd, "scheduler": one_cycle},
    "Adagrad": {"optimizer": lambda m: optim.Adagrad(m.parameters(), lr_decay=0.1, initial_accumulator_value=0.01)},
    "RMSprop on shards": {
        "optimizer": lambda m: optim.RMSprop(zerocast.decay_groups(m, 0.1), lr=1e-3, eps=1e-4, momentum=0.5)
    },
}


def build(case, seed):
    torch.manual_seed(seed)
    model = case.get("model", models.Tied)()
    optimizer = case.get("optimizer", adamw)(model)
    return model, optimizer, case["scheduler"](optimizer) if "scheduler" in case else None


def losses(case, model, reference, step, rank):
    """One for each backward call of a step."""
    for call in range(case.get("backwards", lambda _: case.get("accumulation", 1))(step)):
        batches = [
            models.batch_for(step, 100 * call + 10 * forward + rank) for forward in range(case.get("forwards", 1))
        ]
        loss = sum(model(batch) for batch in batches)
        with torch.no_grad():
            anchor = reference(batches[0]) if "reference" in case else None
        yield loss if anchor is None else loss + (loss - anchor) ** 2


def plain(case):
    model, optimizer, scheduler = build(case, 0)
    start, reference = [value.detach().clone() for value in model.parameters()], build(case, 0)[0]
    for step in range(STEPS):
        for rank in range(zerocast.get_world_size()):
            for loss in losses(case, model, reference, step, rank):
                (loss / zerocast.get_world_size() / case.get("accumulation", 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return start, [value.detach() for value in model.parameters()]


def sharded(case, stage):
    zero = {"stage": stage, "param_persistence_threshold": 0, "max_reuse_distance": 0}
    config = {"zero_optimization": zero, "gradient_accumulation_steps": case.get("accumulation", 1)}
    rank = zerocast.get_rank()
    model, optimizer, scheduler = build(case, rank)  # only rank 0's weights may count
    config["zerocast"] = {"broadcast_buffers": bool([*model.buffers()])}
    engine, *_ = zerocast.initialize(
        None, model, optimizer, lr_scheduler=scheduler, config=config, unit_classes=case.get("classes", ())
    )
    frozen = config | {"zero_optimization": zero | {"stage": 3}}
    reference = zerocast.initialize(model=build(case, rank)[0], config=frozen)[0] if "reference" in case else None
    for step in range(STEPS):
        for loss in losses(case, engine, reference, step, rank):
            engine.backward(loss)
            if "accumulation" in case:
                engine.step()
        if "accumulation" not in case:
            engine.step()
    gathers = engine._state.describe().gathers
    assert (gathers >= 2 * STEPS) if stage == 3 else gathers == 0
    assert gathers == 0 or not any(map(models.is_whole, model.parameters()))
    weights = [safe_get_full_fp32_param(value) for value in model.parameters()]
    engine.destroy()
    return weights


def main():
    errors = {}
    for name, case in CASES.items():
        start, expected = map(torch.nn.utils.parameters_to_vector, plain(case))
        for stage in range(4):
            found = torch.nn.utils.parameters_to_vector(sharded(case, stage))
            errors.setdefault(name, []).append(((found - expected).norm() / (expected - start).norm()).item())
    if zerocast.get_rank() == 0:
        print(json.dumps(errors))


if __name__ == "__main__":
    imports.freeze()
    main()
