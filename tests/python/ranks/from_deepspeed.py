"""`deepspeed FOLDER` trains each case, saves it half way, and records how it goes on. `zerocast FOLDER` goes on from
the imported checkpoints, and rank 0 prints the errors."""

import importlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim

HALF, BATCH = 3, 6
WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9, "warmup_type": "linear"}}
IN_CONFIG = {"optimizer": {"type": "AdamW", "params": {"weight_decay": 0.1, "torch_adam": True}}, "scheduler": WARM_UP}
CASES = {
    "stage-1": (1, optim.AdamW, {}),
    "stage-2": (2, None, IN_CONFIG),
    "stage-3": (3, optim.AdamW, {}),
    "sgd": (2, lambda groups, lr: optim.SGD(groups, lr, momentum=0.9), {}),
    "adagrad": (1, lambda groups, lr: optim.Adagrad(groups, lr), {}),
    "rmsprop": (3, optim.RMSprop, {}),
    "bf16": (3, optim.AdamW, {"bf16": {"enabled": True}}),
}


class Model(nn.Module):
    """Odd sizes, a tie, a frozen layer and a buffer."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        self.head.weight = self.table.weight
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))
        self.layers[1].requires_grad_(False)
        self.register_buffer("shift", torch.randn(5))

    def forward(self, tokens):
        hidden = self.table(tokens)
        for layer in self.layers:
            hidden = layer(hidden + self.shift.to(hidden.dtype)).tanh()
        return nn.functional.cross_entropy(self.head(hidden).float(), (3 * tokens + 1) % 11)


def make(library, case, seed):
    stage, kind, more = CASES[case]
    torch.manual_seed(seed)
    model = Model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [value for value in trained if value.dim() == dims]} for dims in (2, 1)]
    groups[1]["weight_decay"] = 0.0
    optimizer = kind and kind(groups, 0.01)
    zero = {"stage": stage} | ({"sub_group_size": 20, "stage3_param_persistence_threshold": 0} if stage == 3 else {})
    config = {"train_batch_size": BATCH, "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True}
    return library.initialize(
        model=model,
        optimizer=optimizer,
        model_parameters=groups,
        lr_scheduler=kind and optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        config=config | more | {"zero_optimization": zero},
    )[0]


def learn(library, engine):
    for step in range(engine.global_steps, engine.global_steps + HALF):
        tokens = torch.randint(11, (BATCH,), generator=torch.Generator().manual_seed(step))
        engine.backward(engine(tokens.chunk(engine.world_size)[engine.global_rank]))
        engine.step()
    return weights_of(library, engine)


def weights_of(library, engine):
    trained = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    return torch.cat([library.utils.safe_get_full_fp32_param(parameter).flatten() for parameter in trained])


def write(library, case, folder):
    engine = make(library, case, seed=0)
    half = learn(library, engine)
    engine.save_checkpoint(str(folder), client_state={"epoch": 7, "best": torch.tensor([0.5])})
    end = learn(library, engine)
    if engine.global_rank == 0:
        save_file({"half": half, "end": end}, folder / "expected.safetensors")
        for script in folder.glob("*.py"):  # DeepSpeed copies its own converters in
            script.unlink()


def go_on(library, case, folder):
    engine, expected = make(library, case, seed=1), load_file(folder / "expected.safetensors")
    _, client_state = engine.load_checkpoint(folder)
    assert client_state == {"epoch": 7, "best": 0.5}
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (HALF, HALF * BATCH, HALF)
    assert torch.equal(weights_of(library, engine), expected["half"])
    return float((learn(library, engine) - expected["end"]).norm() / (expected["end"] - expected["half"]).norm())


if __name__ == "__main__":
    chosen = importlib.import_module(sys.argv[1])
    errors = {
        case: (write if sys.argv[1] == "deepspeed" else go_on)(chosen, case, Path(sys.argv[2]) / case) for case in CASES
    }
    if torch.distributed.get_rank() == 0:
        print(json.dumps(errors))
