"""One step of every architecture that has a plan, split over two ranks, against one plain process.

Prints the outcome for each axis and architecture: the errors of the whole and of the worst tensor, or the reason
for a refusal or a failure.
"""

import json
import sys
import warnings

import torch
import transformers
import zerocast
from tiny_architectures import architectures, loss_of, tiny_model
from zerocast.splits import split_of

SECTIONS = {
    "tensor": {"tensor_parallel": {"autotp_size": 2}},
    "expert": {"expert_parallel": {"enabled": True, "autoep_size": 2}},
}
CONFIG = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": {"stage": 1}}
CONFIG["optimizer"] = {"type": "SGD", "params": {"lr": 1.0}}


def errors_of(before, after, gradients):
    """Also of the worst tensor, since a norm's or a bias's would vanish among the others. Rounding has an allowance."""
    total = torch.cat([its.flatten() for its in gradients.values()]).norm()
    gaps = {name: (before[name] - after[name] - its).norm().nan_to_num(1e9) for name, its in gradients.items()}
    worst = max(
        ((gaps[name] / (its.norm() + 0.001 * (total + before[name].norm()))).item(), name)
        for name, its in gradients.items()
    )
    return (torch.stack([*gaps.values()]).norm() / total).item(), *worst


def compare(kind, axis):
    plain, model, seeds = tiny_model(kind), tiny_model(kind), [0] if axis == "tensor" else [0, 1]
    before = {name: its.detach().clone() for name, its in plain.named_parameters()}
    for seed in seeds:
        torch.manual_seed(0)
        (loss_of(plain, kind, seed) / len(seeds)).backward()
    gradients = {
        name: torch.zeros_like(its) if its.grad is None else its.grad for name, its in plain.named_parameters()
    }
    try:
        engine, *_ = zerocast.initialize(model=model, config=CONFIG | SECTIONS[axis])
    except ValueError as error:
        return f"refused: {error}"
    try:
        assert any(split_of(its) for its in model.parameters())
        torch.manual_seed(0)
        engine.backward(loss_of(model, kind, seeds[zerocast.comm.get_rank() % len(seeds)], engine))
        engine.step()
        return errors_of(before, model.state_dict(), gradients)
    except RuntimeError as error:
        if "_parallel" not in str(error):
            raise
        return f"refused: {error}"
    finally:
        engine.destroy()


warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
zerocast.init_distributed()
for name, kind in architectures().items():
    for axis, plan in {"tensor": kind.base_model_tp_plan, "expert": kind.base_model_ep_plan}.items():
        if plan and (len(sys.argv) == 1 or name in sys.argv):
            try:
                outcome = compare(kind, axis)
            except Exception as error:  # the test reports all that fail, and not only the first
                outcome = f"failed: {error!r}"
            if zerocast.comm.get_rank() == 0:
                print(json.dumps([axis, name, outcome]), flush=True)
