"""The C trainer and the engine, against plain unsharded PyTorch from the same weights."""

import functools
import json

import numpy
import pytest
import torch
from gpt2 import SHAPES, Gpt2
from support import BUILD, COMMAND, TEXT, run

MATCH = 1e-4
BATCH = 16
STEPS = 20
# A key's bias has no true gradient, and with the default eps Adam would blow its rounding noise up to full steps.
OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6}),
    "SGD": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "Adagrad": (torch.optim.Adagrad, {"lr": 3e-3, "eps": 1e-5, "lr_decay": 0.1}),
}
SAMPLES = torch.tensor(list(TEXT.read_bytes()), dtype=torch.uint8).unfold(0, 129, 31)[: STEPS * BATCH]


def read_dump(folder, ending):
    shapes = {name: value.shape for name, value in Gpt2(SHAPES["tiny"]).named_parameters()}
    files = {name: numpy.fromfile(folder / f"{name}.{ending}", numpy.float32) for name in shapes}
    return {name: torch.from_numpy(values).view(shapes[name]) for name, values in files.items()}


def relative_error(found, expected):
    found, expected = (torch.cat([value.flatten() for value in values]) for values in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@functools.cache
def in_pytorch(optimizer_name, start_bytes):
    kind, params = OPTIMIZERS[optimizer_name]
    model = Gpt2(SHAPES["tiny"])
    torch.nn.utils.vector_to_parameters(
        torch.frombuffer(bytearray(start_bytes), dtype=torch.float32), model.parameters()
    )
    optimizer, losses, first_grads = kind(model.parameters(), **params), [], None
    for batch in SAMPLES.long().split(BATCH):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        first_grads = first_grads or {name: value.grad.clone() for name, value in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, first_grads, {name: value.detach() for name, value in model.named_parameters()}


@pytest.mark.parametrize(
    ("optimizer", "stage", "ranks", "micro_batch"),
    [
        pytest.param("AdamW", 0, 1, 16, marks=pytest.mark.slow),
        pytest.param("AdamW", 1, 2, 2, marks=pytest.mark.slow),
        ("AdamW", 2, 4, 1),
        ("AdamW", 3, 2, 8),
        ("SGD", 3, 2, 4),
        pytest.param("Adagrad", 2, 2, 8, marks=pytest.mark.slow),
    ],
)
def test_training_matches(tmp_path, optimizer, stage, ranks, micro_batch):
    _, params = OPTIMIZERS[optimizer]
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": micro_batch,
        "optimizer": {"type": optimizer, "params": params},
        "zero_optimization": {"stage": stage, "param_persistence_threshold": 0, "max_reuse_distance": 0},
        "zerocast": {"shortcuts": False},
    }
    (tmp_path / "samples").write_bytes(SAMPLES.numpy().tobytes())
    probe = [BUILD / "tests" / "gpt2-probe", json.dumps(config), tmp_path / "samples", STEPS, tmp_path, "cpu"]
    printed = run(COMMAND, "run", "--ranks", ranks, "--", *probe).stdout.split()
    start, grads, end = (read_dump(tmp_path, ending) for ending in ("start", "grad", "end"))

    start_bytes = torch.nn.utils.parameters_to_vector(start.values()).numpy().tobytes()
    losses, expected_grads, expected_end = in_pytorch(optimizer, start_bytes)
    assert numpy.array(printed, float).reshape(STEPS, -1).mean(1) == pytest.approx(losses, rel=MATCH)
    worst = max(relative_error([grads[name]], [expected_grads[name]]) for name in start)
    change = relative_error(*([weights[name] - start[name] for name in start] for weights in (end, expected_end)))
    print(f"worst gradient {worst:.1e}, change in the weights {change:.1e}")
    assert worst <= MATCH
    assert change <= MATCH
