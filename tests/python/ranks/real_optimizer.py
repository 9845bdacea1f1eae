"""The returned optimizer, the gradients that it sees, and changes of what it holds."""

import argparse
import copy
import functools
import io

import models
import optimi
import pytest
import torch
import torch.distributed as dist
import zerocast
from torch import nn, optim
from twins import Twins, adamw, assert_near, checks_in, common_folder, config_for, run, sgd, vector
from zerocast.utils import safe_get_full_fp32_param, safe_get_full_grad


def up(model):
    return model.layers[1].up.weight


def partly_frozen():
    model = models.Tied()
    model.layers[1].requires_grad_(False)
    return model


def check_a_layer_unfrozen_later_learns(stage):
    for optimizer in (adamw, optim.RMSprop):
        twins = Twins(
            stage,
            partly_frozen,
            functools.partial(optim.RMSprop, eps=1e-3) if optimizer is optim.RMSprop else optimizer,
            accumulation=2,
        ).train(3)
        before, view = twins.engine.memory()["optimizer"], twins.model.state_dict()["head.weight"]
        twins.both(lambda model: model.layers[1].requires_grad_(True))
        twins.train(3).check()
        assert twins.engine.memory()["optimizer"] > before and twins.engine.global_steps == 3
        torch.testing.assert_close(view, twins.plain.head.weight.detach())
        twins.both(lambda model: model.layers[2].requires_grad_(False))
        twins.finish()


def check_a_new_plan_keeps_the_masters_the_scale_and_the_schedule(stage):
    config = config_for(stage, fp16={"enabled": True, "initial_scale_power": 20}, optimizer={"type": "AdamW"})
    config["scheduler"] = {"type": "WarmupCosineLR", "params": {"total_num_steps": 20, "warmup_num_steps": 3}}
    results = []
    for moves in (False, True):
        torch.manual_seed(0)
        engine = zerocast.initialize(model=models.Tied(), config=config)[0]
        for step in range(12):
            if moves and step % 4 == 1:
                engine.optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
            engine.backward(engine(models.batch_for(step, engine.global_rank)))
            engine.step()
        assert 0 < engine.skipped_steps < 10
        results.append(
            (vector(map(safe_get_full_fp32_param, engine.parameters())), engine.get_lr(), engine.skipped_steps)
        )
        engine.destroy()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_added_groups_and_parameters_outside_the_model_learn(stage):
    def loss(model, batch):
        return model(batch) * model.outside[0].sum() + model.outside[1].square().sum()

    def build():
        model = models.Tied()
        model.outside = [nn.Parameter(torch.full([3], 0.3)), torch.ones(2, requires_grad=True)]
        return model

    twins = Twins(
        stage, build, adamw, loss, chosen=lambda model: [*model.layers.parameters(), model.outside[0]]
    ).train()
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        model.outside[1].grad = None
        optimizer.add_param_group({"params": [model.table.weight, model.outside[1]], "lr": 0.03})
    twins.train()
    twins.optimizer.param_groups[1]["eps"] = twins.plain_optimizer.param_groups[1]["eps"] = 1e-2
    twins.train()
    assert twins.engine.config["optimizer"]["type"] != "AdamW"
    assert_near(vector(twins.model.outside), vector(twins.plain.outside), vector(build().outside))
    twins.finish()


def check_a_replaced_or_resized_module_learns(stage):
    twins = Twins(stage, optimizer=adamw).train()
    old, expected = twins.both(lambda model: model.layers[3])
    twins.model.layers[3] = models.Layer()
    twins.plain.layers[3] = copy.deepcopy(twins.model.layers[3])
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        optimizer.param_groups[0]["params"] = list(model.parameters())
        table = model.table.weight
        table.data = torch.cat([table.data, table.data[:2]])
        optimizer.state.pop(table)
    twins.train().check()
    assert type(old.up.weight) is nn.Parameter
    torch.testing.assert_close(old.state_dict(), expected.state_dict())
    twins.finish()


def check_a_configs_optimizer_follows_a_replaced_module(stage):
    engine = zerocast.initialize(
        model=models.Tied(), config=config_for(stage, optimizer={"type": "AdamW"}, bf16={"enabled": True})
    )[0]
    torch.manual_seed(engine.global_rank)
    engine.module.layers[0] = models.Layer()
    start = zerocast.all_gather(engine.module.layers[0].up.weight)[0].bfloat16().float()
    engine.backward(engine(models.batch_for(0, engine.global_rank)))
    engine.step()
    assert 0 < (safe_get_full_fp32_param(engine.module.layers[0].up.weight) - start).abs().max() < 2e-3
    engine.destroy()


def check_a_checkpoint_has_the_names_of_a_module_that_was_wrapped_later(stage):
    twins = Twins(stage).train(1)
    twins.both(lambda model: setattr(model.layers[1], "up", nn.Sequential(model.layers[1].up)))
    other = zerocast.initialize(model=copy.deepcopy(twins.plain), optimizer=sgd, config=twins.config)[0]
    with common_folder() as folder:
        twins.train(1).engine.save_checkpoint(folder)
        other.load_checkpoint(folder)
    torch.testing.assert_close(other.module.state_dict(), twins.plain.state_dict())
    other.destroy()
    twins.finish()


def check_one_rank_may_be_the_first_to_need_a_new_plan(stage):
    def gather():
        with zerocast.zero.GatheredParameters(twins.model.table.weight, modifier_rank=0):
            pass

    twins = Twins(stage, chosen=lambda model: [model.table.weight]).train(1)
    for number, wait in enumerate([dist.barrier, zerocast.barrier, gather]):
        for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
            optimizer.add_param_group({"params": list(model.layers[number].parameters())})
        if zerocast.get_rank() == 1:
            twins.engine.backward(twins.model(models.batch_for(99, 0)))
        twins.engine.zero_grad()
        wait()
        twins.train(1)
    twins.finish()


def check_a_rank_that_skips_such_a_pass_may_change_more(stage):
    def unfreeze_and_edit(model):
        model.layers[0].requires_grad_(True)
        model.table.weight.mul_(0.5)

    def frozen():
        model = models.Tied()
        model.layers.requires_grad_(False)
        return model

    twins = Twins(stage, frozen).train(1)
    twins.both(lambda model: model.layers[1].requires_grad_(True))
    if zerocast.get_rank() == 1:
        twins.engine.backward(twins.engine(models.batch_for(99, 0)))
    twins.engine.zero_grad()
    twins.both(unfreeze_and_edit)
    twins.finish()


def learn_on_rank_1(twins):
    batch = models.batch_for(99, 0)
    (twins.plain(batch) / zerocast.get_world_size() / twins.accumulation).backward()
    if zerocast.get_rank() == 1:
        twins.engine.backward(twins.engine(batch))


def check_the_gradients_of_such_a_pass_count(stage):
    for accumulation in (1, 2):
        twins = Twins(stage, partly_frozen, accumulation=accumulation).train(accumulation)
        twins.both(lambda model: model.layers[1].requires_grad_(True))
        learn_on_rank_1(twins)
        learn_on_rank_1(twins)
        twins.both(lambda model: model.table.weight.mul_(0.5))
        twins.step()
        twins.engine.zero_grad()
        twins.finish()


def check_such_a_gradient_is_not_lost_in_silence(stage):
    twins = Twins(stage, partly_frozen, accumulation=2)
    up(twins.model).requires_grad_(True)
    learn_on_rank_1(twins)
    zerocast.barrier()
    up(twins.model).requires_grad_(False)
    if zerocast.get_rank() == 1:
        with pytest.raises(RuntimeError, match=r"layers\.1\.up\.weight got a gradient in a pass that some ranks"):
            twins.engine.step()
    twins.engine.destroy()


def check_adagrads_state_dict_loads_after_a_checkpoint_without_updates(stage):
    twins = Twins(stage, optimizer=functools.partial(optim.Adagrad, initial_accumulator_value=0.1))
    with common_folder() as folder:
        twins.engine.save_checkpoint(folder)
        twins.engine.load_checkpoint(folder)
    for optimizer in (twins.optimizer, twins.plain_optimizer):
        optimizer.load_state_dict(copy.deepcopy(twins.optimizer.state_dict()))
    twins.finish()


def check_a_layer_frozen_in_mid_window_has_one_gradient_on_all_ranks(stage):
    twins = Twins(stage, models.Wandering, accumulation=2).train(1)
    twins.both(lambda model: model.layers.requires_grad_(False))
    twins.backward()
    twins.both(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    twins.step()
    twins.check()
    twins.engine.destroy()


def check_a_cast_model_goes_on(stage):
    twins = Twins(stage).train()
    twins.model.bfloat16()
    twins.train().check(within=0.1)
    assert up(twins.model).dtype == torch.bfloat16
    twins.engine.destroy()


def check_what_cannot_be_trained_is_refused_by_name(stage):
    for dtype in (torch.complex64, torch.float64):
        model = models.Tied()
        model.layers[0].gains = nn.Parameter(torch.ones(3, dtype=dtype))
        with pytest.raises(ValueError, match=f"layers.0.gains is {dtype}"):
            Twins(stage, lambda model=model: model)
        model.layers[0].gains.requires_grad_(False)
        twins = Twins(stage, lambda model=model: model)
        model.layers[0].gains.requires_grad_(True)
        with pytest.raises(ValueError, match=f"layers.0.gains is {dtype}"):
            twins.train()
        twins.engine.destroy()
    with pytest.raises(ValueError, match="weight is on the meta device"):
        Twins(stage, lambda: nn.Linear(2, 2, device="meta"))


def check_a_second_optimizer_is_refused(stage):
    twins = Twins(stage)
    twins.backward()
    with pytest.raises(RuntimeError, match=r"gradient of table.weight goes to its engine.*add_param_group"):
        sgd(twins.model.parameters()).step()
    twins.step()
    twins.finish()


def check_step_zero_grad_and_hooks_act(stage):
    twins, seen = Twins(stage, optimizer=adamw, accumulation=3), []
    twins.optimizer.register_step_pre_hook(lambda *_: seen.append(up(twins.model).clone()))
    twins.optimizer.register_step_post_hook(lambda *_: seen.append(up(twins.model).clone()))
    twins.backward()
    twins.optimizer.zero_grad()
    twins.drop_plain_window()
    twins.optimizer.step(twins.backward)
    twins.optimizer.step()
    twins.plain_optimizer.step()
    twins.drop_plain_window()
    torch.testing.assert_close(seen, [twins.start["layers.1.up.weight"], up(twins.plain)])
    twins.train(3)
    assert (len(seen), twins.engine.global_steps) == (4, 2)
    twins.finish()


def check_gradients_may_be_assigned(stage):
    twins = Twins(stage, accumulation=2)
    for rank in range(zerocast.get_world_size()):
        (twins.plain(models.batch_for(0, rank)) / zerocast.get_world_size()).backward()
    parameters = list(twins.model.parameters())
    grads = torch.autograd.grad(twins.model(models.batch_for(0, zerocast.get_rank())), parameters)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    twins.optimizer.step()
    twins.plain_optimizer.step()
    twins.drop_plain_window()
    twins.finish()


OPTIMIZERS = [
    adamw,
    sgd,
    functools.partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1),
    functools.partial(optim.NAdam, eps=1e-4),
]


def check_a_state_dict_travels_both_ways(stage):
    for optimizer in OPTIMIZERS:
        first = Twins(stage, optimizer=optimizer).train(3)
        if zerocast.get_rank() == 0:
            torch.save(first.optimizer.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            torch.testing.assert_close(
                saved["state"], first.plain_optimizer.state_dict()["state"], atol=1e-6, rtol=1e-3
            )
        dist.barrier()
        saved, second = first.optimizer.state_dict(), Twins(stage, optimizer=optimizer).train(1)
        first.engine.destroy()
        second.optimizer.load_state_dict(saved)
        second.plain_optimizer.load_state_dict(first.plain_optimizer.state_dict())
        second.finish()


def check_an_optimizer_may_come_with_state(stage):
    def stepped(parameters):
        optimizer = adamw(parameters := list(parameters))
        for parameter in parameters[1:]:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.state[parameters[0]].get("anything")
        return optimizer

    Twins(stage, optimizer=stepped).finish()


def check_edits_of_the_state_count(stage):
    for optimizer in (adamw, OPTIMIZERS[3]):
        twins = Twins(stage, optimizer=optimizer).train()
        for model, its in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
            its.state[up(model)]["exp_avg"][:5].zero_()
            its.state[up(model)]["step"] += 3
            its.state[model.table.weight]["exp_avg_sq"] = torch.ones_like(model.table.weight)
            del its.state[model.layers[0].up.bias]
        twins.train().check()
        twins.optimizer.state.clear()
        twins.plain_optimizer.state.clear()
        twins.finish()


def check_zero_grad_straight_after_a_step_drops_nothing(stage):
    twins = Twins(stage, accumulation=2)
    for owner in (twins.engine, twins.optimizer, twins.model, twins.engine):
        owner.zero_grad()
        twins.train(1)
    if zerocast.get_rank() == 0:
        twins.engine.zero_grad()
    assert twins.engine.global_steps == 2
    twins.finish()


def clear_by_hand(twins):
    for parameter in twins.model.parameters():
        parameter.grad = None


def check_a_batch_is_dropped_whichever_ranks_ran_backward(stage):
    ways = [lambda t: t.engine.zero_grad(), lambda t: t.model.zero_grad(), clear_by_hand]
    for accumulation, way in zip((1, 3, 2), ways, strict=True):
        twins = Twins(stage, accumulation=accumulation, zero={"reduce_bucket_size": 500})
        for ranks in ([0], [1], [0, 1]):
            twins.train(accumulation + 1)
            way(twins)
            if zerocast.get_rank() in ranks:
                twins.engine.backward(twins.engine(models.batch_for(99, 0)))
            # Ranks tell each other of a failure, and the one that had it may have cleaned up before.
            if is_early := ranks == [1] and zerocast.get_rank() == 0:
                way(twins)
            if ranks == [1]:
                dist.all_reduce(torch.ones(1))
            if not is_early:
                way(twins)
            twins.drop_plain_window()
        twins.finish()


def check_running_out_of_memory_leaves_the_engine_usable(stage):
    def fail(*_):
        if zerocast.get_rank() == 1:
            raise torch.OutOfMemoryError

    twins = Twins(stage).train(1)
    layer = twins.model.layers[2]
    for register in (layer.down.register_forward_hook, layer.up.weight.register_hook):
        with register(fail):
            try:
                twins.engine.backward(twins.engine(models.batch_for(99, 0)))
                assert zerocast.get_rank() == 0
            except torch.OutOfMemoryError:
                pass
        twins.engine.zero_grad()
        twins.train(1)
    twins.finish()


def check_hooks_see_one_processes_gradient(stage):
    for more in ({}, {"zerocast": {"reproducible": True}}):
        twins, seen = Twins(stage, **more), []
        for model in (twins.model, twins.plain):
            up(model).register_hook(lambda grad, seen=seen: seen.append(grad.clone()))
            up(model).register_post_accumulate_grad_hook(lambda value, seen=seen: seen.append(value.grad.clone()))
        twins.engine.backward(twins.engine(models.batch_for(0, 0)))
        twins.plain(models.batch_for(0, 0)).backward()
        torch.testing.assert_close(seen[:2], seen[2:])
        twins.step()
        twins.finish()


def check_grad_is_the_global_gradient_and_edits_count(stage):
    twins = Twins(stage, models.Wandering, adamw, accumulation=2).train(1)
    assert up(twins.model).grad is None
    twins.backward()
    table, plain_table = twins.model.table.weight, twins.plain.table.weight
    if zerocast.get_rank() == 1:
        assert_near(table.grad, plain_table.grad)
    assert_near(safe_get_full_grad(table), plain_table.grad)
    torch.testing.assert_close(*twins.both(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01)))
    kept = table.grad
    twins.step()
    assert safe_get_full_grad(table) is None and table.grad is None
    with pytest.raises(RuntimeError, match="went with a step"):
        kept.norm()
    twins.finish()

    twins = Twins(stage, optimizer=adamw).train(1)
    twins.backward()
    for model in (twins.model, twins.plain):
        up(model).grad = None
        model.table.weight.grad /= 2
        model.table.weight.grad.data[3] = 0
        model.layers[0].up.bias.grad = model.layers[0].up.bias.grad.sign()
    twins.step()
    twins.finish()


def check_a_backward_pass_may_cross_another_engines_model(stage):
    def through(first, second, batch):
        return first(batch) * second(batch)

    first, second = Twins(stage), Twins(stage, accumulation=2)
    for step in range(4):
        first.engine.backward(through(first.engine, second.engine, models.batch_for(step, zerocast.get_rank())))
        for rank in range(ranks := zerocast.get_world_size()):
            loss = through(first.plain, second.plain, models.batch_for(step, rank)) / ranks
            loss.backward(inputs=list(first.plain.parameters()), retain_graph=True)
            (loss / 2).backward(inputs=list(second.plain.parameters()))
        first.step()
        if step >= 2:  # as a discriminator does, before its own loss
            second.engine.zero_grad()
            second.plain.zero_grad()
            second.backward()
        second.step()
    assert second.engine.global_steps == 2
    first.finish()
    second.finish()


class Slowing(optim.Optimizer):
    """It counts in its groups and in itself, and spares vectors its decay."""

    is_element_wise = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for value in (value for value in group["params"] if value.grad is not None):
                value.mul_(1 - 0.01 * (value.dim() > 1)).sub_(
                    value.grad, alpha=group["lr"] / group["count"] / self.calls**0.5
                )


def check_element_wise_optimizers_run_exactly(stage):
    for optimizer in (Slowing, functools.partial(optimi.AdamW, lr=1e-2, eps=1e-4)):
        twins = Twins(stage, optimizer=optimizer, chosen=lambda model: zerocast.decay_groups(model, 0.1)).train(3)
        resumed = Twins(3 - stage, optimizer=optimizer, chosen=lambda model: zerocast.decay_groups(model, 0.1))
        with common_folder() as folder:
            twins.engine.save_checkpoint(folder)
            resumed.engine.load_checkpoint(folder, load_lr_scheduler_states=False)
        resumed.plain, resumed.plain_optimizer = twins.plain, twins.plain_optimizer
        if optimizer is Slowing:
            resumed.optimizer.calls = twins.optimizer.calls  # which PyTorch does not save either
        twins.check()
        twins.engine.destroy()
        resumed.finish()


def check_a_warm_start_keeps_the_new_rate(stage):
    def start(rate):
        optimizer = optim.AdamW((model := models.Tied()).parameters(), rate)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return zerocast.initialize(None, model, optimizer, lr_scheduler=schedule, config=config_for(stage))[0]

    engines = start(0.1), start(1e-5)
    with common_folder() as folder:
        engines[0].save_checkpoint(folder)
        engines[1].load_checkpoint(folder, load_optimizer_states=False)
    assert engines[1].get_lr() == [1e-5]
    engines[1].backward(engines[1](models.batch_for(0, 0)))
    engines[1].step()
    assert engines[1].get_lr() == [1e-5]
    for engine in engines:
        engine.destroy()


def check_the_arguments_and_the_loader():
    flags = argparse.Namespace(local_rank=-1)
    engine, _, loader, _ = zerocast.initialize(flags, models.Tied(), training_data=range(64), config=config_for(0))
    assert flags.local_rank == zerocast.get_rank()
    first, second = (torch.cat(list(loader)) for _ in range(2))
    assert not torch.equal(first, second) and sorted(torch.cat(zerocast.all_gather(second)).tolist()) == [*range(64)]
    loader.sampler.set_epoch(0)
    assert torch.equal(torch.cat(list(loader)), first)
    engine.destroy()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run(CHECKS)
