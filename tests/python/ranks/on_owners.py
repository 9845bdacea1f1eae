"""Optimizers that step whole tensors, Muon, and small state."""

import copy
import functools
import io

import models
import pytest
import schedulefree
import torch
import torch.distributed as dist
import zerocast
from torch import nn, optim
from twins import Twins, adamw, assert_near, checks_in, common_folder, config_for, run, vector
from zerocast.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state, safe_set_full_optimizer_state

adafactor = functools.partial(optim.Adafactor, lr=0.05)


def up(model):
    return model.layers[1].up.weight


def learners(optimizer):
    return [its for group in optimizer.param_groups for its in group["params"] if its.grad is not None]


def resumed(twins, stage, optimizer):
    """Under a new engine, from a checkpoint."""
    other = Twins(stage, type(twins.model), optimizer)
    with common_folder() as folder:
        twins.engine.save_checkpoint(folder)
        other.engine.load_checkpoint(folder)
    twins.engine.destroy()
    other.plain, other.plain_optimizer = twins.plain, twins.plain_optimizer
    return other


def check_each_tensors_state_is_on_one_rank_and_is_stepped_once(stage):
    class Counting(optim.Adafactor):
        def step(self):
            calls.extend(its.shape for its in learners(self))
            super().step()

    calls = []
    twins = Twins(stage, optimizer=Counting)
    twins.backward()
    calls.clear()
    twins.engine.step()
    shapes = zerocast.all_gather(calls)
    assert sorted(shapes[0] + shapes[1]) == sorted(its.shape for its in twins.model.parameters()) and all(shapes)
    held = twins.engine._state.optimizer_state.owned.held.values()
    assert sum(bool(its.tensors) for its in held) == len(calls)
    twins.engine.destroy()


def check_a_new_plan_moves_the_state_to_its_new_owners(stage):
    def frozen():
        model = models.Tied()
        model.layers[0].up.requires_grad_(False)
        return model

    twins = Twins(stage, frozen, adafactor, accumulation=2).train(5)
    owned = twins.engine._state.optimizer_state.owned
    owners = {key: its.owner for key, its in owned.held.items()}
    twins.both(lambda model: model.requires_grad_(True))
    twins.train(3).check()
    assert any(owned.held[key].owner != owner for key, owner in owners.items())
    twins.engine.offload_states()
    twins.engine.reload_states()
    # This sets the first engine aside.
    zerocast.initialize(model=twins.model, config=config_for(0 if stage == 3 else 3))
    twins.engine(models.batch_for(0, 0))
    twins.finish()


def check_the_state_is_read_edited_and_carried_in_a_state_dict(stage):
    first = Twins(stage, optimizer=adafactor).train(3)
    if zerocast.get_rank() == 1:
        torch.save(first.optimizer.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        torch.testing.assert_close(saved["state"], first.plain_optimizer.state_dict()["state"], atol=1e-8, rtol=1e-3)
    dist.barrier()
    rows = safe_get_full_optimizer_state(up(first.model), "row_var")
    safe_set_full_optimizer_state(up(first.model), 2 * rows, "row_var")
    first.plain_optimizer.state[up(first.plain)]["row_var"] *= 2
    replaced = first.optimizer.state[up(first.model)]["col_var"]
    for model, its in ((first.model, first.optimizer), (first.plain, first.plain_optimizer)):
        its.state[up(model)]["step"] += 3
        its.state[up(model)]["col_var"] = torch.ones(1, models.WIDTH)
        del its.state[model.layers[0].up.bias]
    first.train().check()
    with pytest.raises(RuntimeError, match=r"state of layers\.1\.up\.weight has been replaced"):
        replaced.sum()
    saved, second = first.optimizer.state_dict(), Twins(3 - stage, optimizer=adafactor).train(1)
    first.engine.destroy()
    second.optimizer.load_state_dict(saved)
    second.plain_optimizer.load_state_dict(first.plain_optimizer.state_dict())
    second.finish()


def check_ranks_must_edit_the_state_alike():
    twins = Twins(2, optimizer=adafactor).train(1)
    twins.optimizer.state[up(twins.model)]["col_var"] = torch.full((1, models.WIDTH), 1.0 + zerocast.get_rank())
    with pytest.raises(RuntimeError, match=r"edited the optimizer's state of layers\.1\.up\.weight differently"):
        twins.train(1)
    twins.engine.destroy()


def check_another_optimizers_state_is_refused_and_changes_nothing():
    kinds = [adafactor, adamw, functools.partial(optim.Adamax, eps=1e-4), functools.partial(optim.NAdam, eps=1e-4)]
    every = [Twins(2, optimizer=kind).train(1) for kind in kinds]
    for ours, theirs in zip(every, every[1:] + every[:1], strict=True):
        with pytest.raises(ValueError, match="another optimizer's"):
            ours.optimizer.load_state_dict(theirs.plain_optimizer.state_dict())
        with common_folder() as folder:
            theirs.engine.save_checkpoint(folder)
            with pytest.raises(zerocast.ZerocastError, match="without the optimizer"):
                ours.engine.load_checkpoint(folder)
    for twins in every:
        twins.finish()


def check_train_and_eval_edit_the_master_weights(stage):
    def start(parameters):
        (optimizer := schedulefree.AdamWScheduleFree(parameters, 1e-2, eps=1e-4)).train()
        return optimizer

    twins = Twins(stage, optimizer=start).train(3)
    for mode in ("eval", "eval", "train"):
        for optimizer in (twins.optimizer, twins.plain_optimizer):
            getattr(optimizer, mode)()
        twins.check()
    if zerocast.get_rank() == 0:
        twins.optimizer.train()  # it has nothing to do, and so waits for nobody
    resumed(twins, 3 - stage, start).finish()

    twins = Twins(stage, optimizer=start, bf16={"enabled": True}).train(3)
    before = safe_get_full_fp32_param(up(twins.model))
    twins.optimizer.eval()
    middle = safe_get_full_fp32_param(up(twins.model))
    assert torch.equal(up(twins.model), middle.bfloat16())
    twins.optimizer.train()
    assert_near(safe_get_full_fp32_param(up(twins.model)), before, middle, within=1e-3)
    twins.optimizer.load_state_dict(copy.deepcopy(twins.optimizer.state_dict()))
    assert twins.train(1).optimizer.state[up(twins.model)]["z"].dtype == torch.float32
    twins.engine.destroy()


class Wrapping(optim.Optimizer):
    """It has an inner optimizer, a count of its own, a table of its own, and slow weights from the start."""

    def __init__(self, parameters):
        self.inner, self.count = adafactor(parameters), 0
        super().__init__(self.inner.param_groups, {})
        self.slow = {its: its.detach().clone() for its in self.param_groups[0]["params"]}
        self.spared = {id(self.param_groups[0]["params"][0])}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for value in learners(self) if self.count % 2 else ():
            if id(value) not in self.spared:
                value.copy_(self.slow[value].lerp_(value, 0.5))


class Ranking(optim.Optimizer):
    """Its rate falls with a tensor's place, and it keeps the gradient itself."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for place, value in enumerate(learners(self)):
            value.data = value - self.param_groups[0]["lr"] * 0.9**place * (
                value.grad + self.state[value].get("last", 0)
            )
            self.state[value]["last"] = value.grad


class Shrinking(optim.Adafactor):
    @torch.no_grad()
    def step(self):
        for value in self.param_groups[0]["params"]:
            value.mul_(0.99)
        super().step()


def check_unusual_habits_run_exactly(stage):
    for optimizer in (Wrapping, Ranking, Shrinking):
        resumed(Twins(stage, models.Wandering, optimizer).train(3), 3 - stage, optimizer).finish()


class Noisy(optim.SGD):
    @torch.no_grad()
    def step(self):
        for value in learners(self):
            value.add_(torch.randn_like(value))


def check_random_draws_differ_by_tensor_and_leave_the_scripts_alone():
    twins = Twins(2, optimizer=Noisy)
    twins.backward()
    state = torch.get_rng_state()
    twins.engine.step()
    assert torch.equal(state, torch.get_rng_state())
    draws = [its.norm.bias.sum().item() for its in twins.model.layers]
    assert len(set(draws)) == len(draws)
    twins.engine.destroy()


def check_a_skipped_step_leaves_the_state_alone():
    twins = Twins(3, optimizer=adafactor, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1}).train(8)
    assert 0 < twins.engine.skipped_steps < 8
    assert twins.optimizer.state[up(twins.model)]["step"] == 8 - twins.engine.skipped_steps
    twins.engine.destroy()


def check_offload_and_a_pipeline():
    Twins(3, optimizer=adafactor, zero={"offload_optimizer": {"device": "cpu"}}).finish()
    torch.manual_seed(0)
    plain, batch = nn.Sequential(*(models.Layer() for _ in range(4))), torch.randn(2, 4, models.WIDTH)
    start, theirs = vector(plain.parameters()), adafactor(plain.parameters())
    module = zerocast.PipelineModule(list(copy.deepcopy(plain)), num_stages=2, loss_fn=nn.functional.mse_loss)
    config = config_for(1, train_micro_batch_size_per_gpu=4)
    engine = zerocast.initialize(model=module, optimizer=adafactor(module.parameters()), config=config)[0]
    for _ in range(3):
        engine.train_batch(iter([tuple(batch)]))
        with common_folder() as folder:
            engine.save_checkpoint(folder)
            engine.load_checkpoint(folder)
        engine.optimizer.load_state_dict(engine.optimizer.state_dict())
        nn.functional.mse_loss(plain(batch[0]), batch[1]).backward()
        theirs.step()
        theirs.zero_grad()
    assert_near(torch.cat(zerocast.all_gather(vector(module.parameters()))), vector(plain.parameters()), start)
    engine.destroy()


class Normalizing(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(learners(self), 100)
        super().step()


class Tallying(optim.SGD):
    """What it adds up has no effect in its first steps."""

    def step(self):
        group = self.param_groups[0]
        group["total"] = group.get("total", 0) + sum(its.grad.abs().sum().item() for its in learners(self))
        super().step()


class Viewing(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.blocks = [its.detach().view(-1) for its in self.param_groups[0]["params"]]

    def step(self):
        for block in self.blocks:
            block.zero_()


class Promising(optim.Adafactor):
    is_element_wise = True


def check_what_cannot_be_exact_is_refused_with_the_reason():
    model = models.Tied()
    start = vector(model.parameters())
    for kind, reason in {
        Normalizing: "couples all parameters",
        Tallying: r"couples all parameters, through its param_groups\[0\]\['total'\]",
        Viewing: "holds views",
        Promising: "remove its is_element_wise",
        optim.LBFGS: "needs a closure",
        optim.SparseAdam: "needs sparse gradients",
    }.items():
        optimizer = kind(model.parameters())
        settings = optimizer.state_dict()
        with pytest.raises(ValueError, match=f"{kind.__name__} cannot .*{reason}"):
            zerocast.initialize(model=model, optimizer=optimizer, config=config_for(2))
        assert optimizer.state_dict() == settings and torch.equal(vector(model.parameters()), start)


def check_an_optimizer_follows_a_checkpoint_of_flat_shards():
    class Unlisted(optim.RMSprop):
        def __init__(self, parameters, **marks):
            super().__init__(parameters, eps=1e-3)
            vars(self).update(marks)

    resumed(Twins(2, optimizer=functools.partial(Unlisted, is_element_wise=True)).train(), 3, Unlisted).finish()


def matrices(model):
    return [its for its in model.parameters() if its.dim() == 2]


def of_full_rank(model, batch):
    """Where a gradient has no part in some direction, Muon's rounding to bf16 fills that with noise."""
    random = torch.Generator().manual_seed(int(batch.sum()))
    return model(batch) + sum((its * torch.randn(its.shape, generator=random)).sum() for its in matrices(model))


def check_pytorchs_muon_is_the_built_in_one(stage):
    for more in ({}, {"nesterov": False, "momentum": 0.5, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}):
        muon = functools.partial(optim.Muon, lr=0.02, **more)
        twins = Twins(stage, optimizer=muon, loss=of_full_rank, chosen=matrices).train(3)
        assert twins.engine.config["optimizer"]["type"] == "Muon"
        twins.check(within=0.03)
        ours, theirs = twins.optimizer.state[up(twins.model)], twins.plain_optimizer.state[up(twins.plain)]
        assert ours.keys() == theirs.keys()
        assert_near(ours["momentum_buffer"], theirs["momentum_buffer"], within=1e-3)
        twins.optimizer.load_state_dict(twins.plain_optimizer.state_dict())
        twins.train().check(within=0.03)
        twins.engine.destroy()


def check_the_configs_muon_clips_first_and_leaves_the_rest_to_adamw(stage):
    torch.manual_seed(0)
    model = models.Tied()
    model.table.weight.use_muon = False
    plain, ranks = copy.deepcopy(model), zerocast.get_world_size()
    params = {"muon_lr": 0.02, "adam_lr": 1e-3, "weight_decay": 0.1, "eps": 1e-4, "betas": [0.8, 0.9]}
    config = config_for(stage, optimizer={"type": "Muon", "params": params}, gradient_clipping=0.05)
    engine, optimizer, *_ = zerocast.initialize(model=model, config=config)
    assert [(group["use_muon"], group["lr"]) for group in optimizer.param_groups] == [(True, 0.02), (False, 1e-3)]

    def halves(model):
        return matrices(model.layers), [its for its in model.parameters() if its.dim() < 2 or its is model.table.weight]

    starts = [*map(vector, halves(plain))]
    theirs = optim.Muon(halves(plain)[0], 0.02, 0.1), optim.AdamW(halves(plain)[1], 1e-3, (0.8, 0.9), 1e-4, 0.1)
    for step in range(3):
        engine.backward(of_full_rank(model, models.batch_for(step, zerocast.get_rank())))
        engine.step()
        for rank in range(ranks):
            (of_full_rank(plain, models.batch_for(step, rank)) / ranks).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.05) > 0.1
        for its in theirs:
            its.step()
            its.zero_grad()
    for ours, expected, start in zip(halves(model), halves(plain), starts, strict=True):
        assert_near(vector(ours), vector(expected), start, within=0.03)
    assert [*optimizer.state[up(model)]] == ["momentum_buffer"] and "exp_avg_sq" in optimizer.state[model.table.weight]
    model.layers[0] = models.Layer()
    engine.backward(engine(models.batch_for(9, zerocast.get_rank())))
    engine.step()
    assert [{*map(id, group["params"])} for group in optimizer.param_groups] == [{*map(id, x)} for x in halves(model)]
    engine.destroy()


def check_small_state_takes_less_and_trains_alike(stage):
    bf16 = {"enabled": True}
    small = [
        {"bf16": bf16 | {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
        {"bf16": bf16, "zerocast": {"eight_bit_moments": True}},
    ]
    full = Twins(stage, optimizer=adamw, bf16=bf16).train(4)
    for keys in small:
        twins = Twins(stage, optimizer=adamw, **keys).train(2)
        assert twins.engine.memory()["optimizer"] < 0.6 * full.engine.memory()["optimizer"]
        twins.optimizer.load_state_dict(copy.deepcopy(twins.optimizer.state_dict()))
        twins.engine._planner.move()
        twins.train(2)
        start = vector(twins.start[name] for name, _ in twins.model.named_parameters())
        assert_near(vector(twins.model.parameters()), vector(full.model.parameters()), start, within=0.25)
        moments = [its.optimizer.state[up(its.model)]["exp_avg"] for its in (twins, full)]
        assert_near(*moments, within=0.15)
        twins.engine.destroy()
    full.engine.destroy()
    with pytest.raises(zerocast.ZerocastError, match="eight_bit_moments"):
        Twins(stage, optimizer=adafactor, **small[1])


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run(CHECKS)
