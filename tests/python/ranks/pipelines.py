"""Pipelines and recomputation against one plain process, on four ranks. Rank 0 prints each check that passes."""

import contextlib
import copy
import io
import itertools
import sys
import time

import imports
import pytest
import torch
import zerocast
from torch import nn, optim
from zerocast.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from zerocast.pipe.graphs import Graph

WIDTH, VOCABULARY, SEED = 16, 23, 7
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Widen(nn.Module):
    """From here on, a mask, a None and a view of weights travel along."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(1, WIDTH))

    def forward(self, x):
        return x.relu_(), x.sum(-1, keepdim=True) > 1, None, self.shift[0]


class Block(nn.Module):
    def __init__(self, way="plain"):
        super().__init__()
        self.way, self.norm = way, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.up.weight.requires_grad_(way != "frozen")
        self.register_buffer("calls", torch.zeros(()))

    def inner(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, inputs):
        x, mask, nothing, shift = inputs
        self.calls += self.training
        if self.way == "twice":
            x = self.inner(x)
        inner = zerocast.checkpointing.checkpoint(self.inner, x) if self.way == "checkpoint" else self.inner(x)
        return x + inner * mask + shift, mask, nothing, shift


def specs():
    return [
        TiedLayerSpec("table", nn.Embedding, VOCABULARY, WIDTH),
        LayerSpec(Widen),
        *(LayerSpec(Block, way) for way in ("plain", "twice", "checkpoint", "frozen")),
        lambda inputs: inputs[0],
        TiedLayerSpec("table", nn.Embedding, VOCABULARY, WIDTH, forward_fn=lambda table, x: x @ table.weight.T / 4),
    ]


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(k):
    tokens = torch.randint(VOCABULARY, (2, 3 + k % 5), generator=torch.Generator().manual_seed(k))
    return tokens[:, :-1], tokens[:, 1:]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        for number, spec in enumerate(specs()[:6]):
            torch.manual_seed(SEED + number)
            self.add_module(str(number), spec.build())

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x[0] @ self.get_parameter("0.weight").T / 4


def sgd(parameters):
    return optim.SGD(parameters, lr=0.05, momentum=0.9)


def config_for(stage, micro_batches, **more):
    zero = {"stage": stage, "param_persistence_threshold": 0, "max_reuse_distance": 0}
    sizes = {"train_batch_size": 2 * micro_batches, "train_micro_batch_size_per_gpu": 2}
    return sizes | {"gradient_clipping": 1, "zero_optimization": zero} | more


def start(config, optimizer=sgd, **options):
    module = PipelineModule(specs(), loss_fn=loss_fn, seed_layers=True, base_seed=SEED, **options)
    return zerocast.initialize(model=module, optimizer=optimizer, config=config)[0]


def data_for(engine, first=0):
    replicas = 4 // engine.num_stages
    return map(batch, itertools.count(first + engine.global_rank % replicas, replicas))


def train_plainly(micro_batches, steps, make_optimizer=sgd):
    model, losses = Plain(), []
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        batches = map(batch, range(step * micro_batches, (step + 1) * micro_batches))
        losses.append(sum(loss_fn(model(x), y) for x, y in batches) / micro_batches)
        optimizer.zero_grad()
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model, torch.stack(losses).detach()


def assert_same_change(engine, model):
    first, found = dict(Plain().named_parameters()), {slot.name: slot.read() for slot in engine._state.slots}
    errors = torch.cat([(found[name].to(value.device) - value).flatten() for name, value in model.named_parameters()])
    changes = torch.cat([(first[name] - value).flatten() for name, value in model.named_parameters()])
    assert errors.norm() <= 1e-4 * changes.norm(), (errors.norm(), changes.norm(), engine.config["pipeline"])


def match(config, micro_batches=4, optimizer=sgd, **options):
    model, expected = train_plainly(micro_batches, 3, optimizer)
    engine = start(config, optimizer, **options)
    data = data_for(engine)
    torch.testing.assert_close(torch.stack([engine.train_batch(data) for _ in range(3)]), expected)
    assert_same_change(engine, model)
    assert {float(buffer) for buffer in engine.module.buffers()} <= {3.0 * engine.gradient_accumulation_steps()}
    lengths = engine.lengths
    engine.destroy()
    return lengths


@check
def every_schedule_and_stage_matches():
    for stages, schedule, stage in itertools.product((2, 4), SCHEDULES, range(4)):
        match(config_for(stage, 6 // stages * 2, pipeline={"stages": stages, "schedule": schedule}), 6 // stages * 2)


@check
def gradients_that_go_in_pieces_match():
    for schedule, stage in itertools.product(("1f1b", "zero-bubble"), range(4)):
        config = config_for(stage, 4, pipeline={"stages": 2, "schedule": schedule})
        config["zero_optimization"]["reduce_bucket_size"] = 8
        match(config)


@check
def recomputation_matches():
    for schedule, interval in zip(SCHEDULES, (1, 2, 3, 2), strict=True):
        match(config_for(3, 4, pipeline={"stages": 2, "schedule": schedule}), activation_checkpoint_interval=interval)
    match(config_for(2, 4, **{"zerocast.recompute.layers": [0, 3, 7]}), num_stages=1)


@check
def any_optimizer_runs():
    match(
        config_for(1, 4), optimizer=lambda parameters: optim.RMSprop(parameters, 1e-3, eps=1e-3), num_stages=2, chunks=2
    )


@check
def each_partition_gives_its_split():
    splits = {
        "uniform": [2, 2, 2, 2],
        "type:^block": [3, 1, 1, 3],
        "parameters": [3, 1, 1, 3],
        (1, 1, 5, 1): [1, 1, 5, 1],
    }
    for method, lengths in splits.items():
        assert match(config_for(0, 4), num_stages=4, partition_method=method) == lengths, method
    fairscale = {"pipeline_parallelism": {"stages": 2, "micro_batch_size": 2, "balance_mode": "Time"}}
    # So slow that no load on the machine makes another split the best.
    slow = TiedLayerSpec(
        "table", nn.Embedding, VOCABULARY, WIDTH, forward_fn=lambda table, x: time.sleep(0.3) or table(x)
    )
    module = PipelineModule([slow, *specs()[1:]], loss_fn=loss_fn, example=batch(0)[0])
    engine = zerocast.initialize(model=module, optimizer=sgd, config=fairscale)[0]
    assert engine.lengths == [1, 7]
    assert engine.train_batch(data_for(engine)).isfinite()
    engine.destroy()


@check
def the_cut_leaves_the_weights_for_later():
    layer = Block()
    graph = Graph([torch.randn(3, WIDTH)], [True])
    graph.outputs = [layer.inner(graph.inputs[0])]
    graph.start_from([torch.ones(3, WIDTH)])
    graph.run_to_inputs(layer.parameters())
    assert graph.input_grads[0] is not None
    assert not graph.weight_grads
    graph.run_to_weights(layer.parameters())
    assert len(graph.weight_grads) == 6


@check
def gradients_may_pass_through_a_stage_untouched():
    layers = [
        LayerSpec(nn.Linear, 4, 4),
        lambda x: (x + 1, 3 * x),
        *[lambda pair: pair[::-1]] * 4,
        lambda pair: pair[0] * pair[1],
        torch.sum,
    ]
    module = PipelineModule(layers, 4, seed_layers=True, base_seed=SEED, partition_method="uniform")
    engine = zerocast.initialize(model=module, optimizer=sgd, config=config_for(0, 1))[0]
    engine.train_batch(iter([(torch.ones(4), None)]))
    torch.manual_seed(SEED)
    y = nn.Linear(4, 4)(torch.ones(4))
    assert engine.get_global_grad_norm() == pytest.approx(5**0.5 * (6 * y + 3).norm().item())
    engine.destroy()


def tracked_dropout(x):
    with zerocast.checkpointing.get_cuda_rng_tracker().fork():
        return nn.functional.dropout(x)


def noisy_layers():
    torch.manual_seed(0)
    zerocast.checkpointing.model_parallel_cuda_manual_seed(0)
    shared = nn.Linear(WIDTH, WIDTH)
    return [
        shared,
        nn.Dropout(),
        nn.BatchNorm1d(WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, WIDTH),
        tracked_dropout,
        shared,
    ]


@check
def a_replay_draws_the_same_numbers():
    results = []
    for interval in (0, 1, 3):
        module = PipelineModule(noisy_layers(), 2, loss_fn=nn.MSELoss(), activation_checkpoint_interval=interval)
        engine = zerocast.initialize(model=module, optimizer=sgd, config=config_for(3, 8))[0]
        data = iter([(torch.randn(4, WIDTH), torch.randn(4, WIDTH)) for _ in range(8)])
        losses = [engine.train_batch(data) for _ in range(2)]
        results.append([losses, [slot.read() for slot in engine._state.slots], [*module.buffers()]])
        assert "6.weight" in [slot.name for slot in engine._state.slots if slot.original is not slot]
        engine.destroy()
    zerocast.checkpointing.get_cuda_rng_tracker().reset()
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@check
def autocast_covers_the_layers_and_the_loss():
    for schedule, dtype in (("1f1b", "bfloat16"), ("zero-bubble", "float16")):
        sections = {"torch_autocast": {"enabled": True, "dtype": dtype}, "fp16": {"initial_scale_power": 8}}
        engine = start(config_for(3, 4, pipeline={"schedule": schedule}, **sections), num_stages=2)
        with torch.autocast(engine.device.type, getattr(torch, dtype)):
            expected = sum(loss_fn(Plain()(x), y) for x, y in map(batch, range(4))) / 4
        data, exact = data_for(engine), train_plainly(4, 2)[1]
        first, second = engine.train_batch(data), engine.train_batch(data)
        assert abs(first - expected) < 1e-6 < abs(first - exact[0]) and abs(second - exact[1]) < 0.02
        engine.destroy()


@check
def the_flops_profiler_counts_a_stage_without_its_replays():
    section = {"enabled": True, "profile_step": 0, "output_file": None}
    engine = start(config_for(3, 4, flops_profiler=section), num_stages=1, activation_checkpoint_interval=2)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        engine.train_batch(data_for(engine))
    macs = batch(0)[0].numel() * WIDTH * (5 * 4 * WIDTH + VOCABULARY)
    assert (f"  {macs / 1000:.2f} KMACs\n" in printed.getvalue()) == (engine.global_rank == 0), printed.getvalue()
    engine.destroy()


@check
def a_plain_engine_recomputes_what_the_config_says():
    def train(**recompute):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Linear(WIDTH, 64 * size), nn.BatchNorm1d(64 * size), nn.Dropout(), nn.Linear(64 * size, WIDTH)
                )
                for size in (1, 4, 1, 2)
            )
        )
        x, calls = torch.randn(512, WIDTH), [0] * 4
        limit = recompute.pop("limit", 0)
        config = config_for(
            3, 1024, train_micro_batch_size_per_gpu=512, zerocast={"recompute": recompute, "memory_limit": limit}
        )
        engine = zerocast.initialize(model=model, optimizer=sgd, config=config, example=x)[0]
        for number, layer in enumerate(model):
            layer[0].register_forward_hook(lambda *_, number=number: calls.__setitem__(number, calls[number] + 1))
        engine.backward(engine(x).square().mean())
        engine.step()
        result = copy.deepcopy([[slot.read() for slot in engine._state.slots], [*model.buffers()]])
        engine.destroy()
        return calls, result

    cases = [
        ({"every_n_layers": 2}, [2, 1, 2, 1]),
        ({"layers": [3]}, [1, 1, 1, 2]),
        ({"strategy": "selective", "ratio": 0.5}, [1, 2, 1, 2]),
        ({"strategy": "adaptive", "limit": "1GiB"}, [1, 1, 1, 1]),
        ({"strategy": "adaptive", "limit": "2.5MiB"}, [1, 2, 1, 1]),
    ]
    expected = train()[1]
    for recompute, calls in cases:
        found = train(**recompute)
        assert found[0] == calls, (recompute, found[0])
        torch.testing.assert_close(found[1], expected, rtol=0, atol=0)


@check
def evaluation_gives_losses_and_outputs():
    engine, model = start(config_for(3, 4), num_stages=2), Plain()
    logits = [model(batch(k)[0]).detach() for k in range(6)]
    losses = torch.stack([loss_fn(logits[k], batch(k)[1]) for k in range(6)])
    torch.testing.assert_close(engine.eval_batch(data_for(engine), num_micro_batches=3), losses.mean())
    outputs = engine.eval_batch(data_for(engine), compute_loss=False, reduce_output=None)
    each, last = engine.eval_batch(data_for(engine), return_logits=True, reduce_output=None)
    mean = engine.eval_batch(itertools.repeat(batch(0)), compute_loss=False)
    if engine.is_last_stage():
        mine = slice(engine.global_rank % 2, 4, 2)
        torch.testing.assert_close(
            [outputs, each, last, mean], [logits[mine], [*losses[mine]], logits[mine][-1], logits[0]]
        )
    else:
        assert outputs is each is last is mean is None
    engine.destroy()


@check
def a_checkpoint_resumes_on_another_split():
    engine = start(config_for(2, 4), num_stages=2)
    engine.train_batch(data_for(engine))
    engine.save_checkpoint(sys.argv[1])
    engine.destroy()
    engine = start(config_for(3, 4), num_stages=4)
    engine.load_checkpoint(sys.argv[1])
    assert {float(buffer) for buffer in engine.module.buffers()} == {2}
    engine.train_batch(data_for(engine, 4))
    assert_same_change(engine, train_plainly(4, 2)[0])
    engine.destroy()


@check
def mistakes_are_named():
    for options, words in [
        ({"num_stages": 3}, "divide the 4 ranks"),
        ({"num_stages": 4, "chunks": 3}, "8 layers cannot be cut into 12"),
        ({"num_stages": 2, "partition_method": [3, 3]}, "does not cut 8 layers"),
        ({"num_stages": 2, "partition_method": "time"}, "needs an example"),
        ({"num_stages": 4}, "the config needs 2"),
    ]:
        with pytest.raises((ValueError, zerocast.ZerocastError), match=words):
            start(config_for(0, 4, pipeline={"stages": 2}), **options)
    engine = start(config_for(2, 4), num_stages=2)
    with pytest.raises(RuntimeError, match="train_batch"):
        engine.step()
    with pytest.raises(StopIteration, match=r"micro-batch 1 on pipeline stage 1 \(rank 3\)"):
        engine.train_batch(itertools.islice(data_for(engine), 1 if engine.global_rank == 3 else 9))
    bad = [batch(0), (batch(1)[0], batch(1)[1] + VOCABULARY * (engine.global_rank == 2))]
    with pytest.raises(
        Exception, match=r"(?s)out of bounds.*stage 1.*micro-batch 1|stage 1.*micro-batch 1.*out of bounds"
    ):
        engine.train_batch(iter(bad))


if __name__ == "__main__":
    imports.freeze()
    zerocast.init_distributed()
    for name, function in CHECKS.items():
        function()
        if zerocast.get_rank() == 0:
            print(name, flush=True)
