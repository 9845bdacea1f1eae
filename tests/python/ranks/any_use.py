"""Uses of a weight other than in its own module's forward, above all at stage 3."""

import copy
import io
import threading
from unittest import mock

import models
import numpy
import pytest
import torch
import torch.distributed as dist
import zerocast
from safetensors.torch import load, save
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from twins import Twins, checks_in, run
from zerocast import gathering, storages, units
from zerocast.placement import Placement

X = torch.linspace(-1, 1, models.WIDTH)


def up(model):
    return model.layers[1].up.weight


def whole(model):
    return [name for name, value in model.named_parameters() if models.is_whole(value)]


class Box:
    def __init__(self, value):
        self.value = value


class Odd(models.Layer):
    """Its output is of a class of its own, it keeps a side loss, and it checkpoints a part of itself."""

    def forward(self, x):
        inner = checkpoint(lambda y: self.down(self.up(self.norm(y))), x, use_reentrant=False)
        self.side, self.row = (x @ self.up.weight.t()).square().mean(), self.down.weight[0]
        return Box(x + inner)


class Unboxing(models.Tied):
    def __init__(self):
        super().__init__(Odd)
        self.layers[2].norm.requires_grad_(False)

    def body(self, x, tokens):
        for layer in self.layers:
            x = layer(x).value
        return x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return 2 * weight @ x

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return 2 * weight.t() @ grad, 2 * torch.outer(grad, x)


def penalty(model, batch):
    x = model.table(batch).detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.body(x, batch).square().sum(), x, create_graph=True)
    return (slope.norm(dim=-1) - 1).square().mean() / 100


def weight_penalty(model, batch):
    loss = model(batch)
    return loss + sum(grad.square().sum() for grad in torch.autograd.grad(loss, [up(model)], create_graph=True))


def offloaded(model, batch):
    with torch.autograd.graph.save_on_cpu():
        return model(batch)


LOSSES = [
    lambda model, batch: model(batch) + model.layers[2].up(model.layers[0].norm(X)).square().mean(),
    lambda model, batch: model(batch) + 0.01 * sum(value.square().sum() for value in model.parameters()),
    lambda model, batch: model(batch) + (up(model) @ model.layers[3].down.weight).T.diagonal().square().mean(),
    lambda model, batch: model(batch) + Doubled.apply(model.layers[0](X), up(model)).square().mean(),
    lambda model, batch: model.layers[0].forward(model.table(batch)).square().mean(),
    penalty,
    weight_penalty,
    offloaded,
]


def check_weights_work_anywhere_in_the_loss(stage):
    twins = Twins(stage)
    for twins.loss in LOSSES:
        twins.both(lambda model: model.load_state_dict(twins.start))
        twins.train().check()
    twins.engine.destroy()


def check_side_losses_and_outputs_of_any_class(stage):
    def loss(model, batch):
        return model(batch) + sum(layer.side + layer.row.square().sum() for layer in model.layers[1:3])

    Twins(stage, Unboxing, loss=loss).finish()


class Remembering(models.Layer):
    def forward(self, x, cache):
        cache.value = [*cache.value, x]
        return super().forward(sum(cache.value) / len(cache.value))


class Caching(models.Tied):
    def __init__(self):
        super().__init__(Remembering)

    def body(self, x, tokens):
        cache = Box([])
        for number, layer in enumerate(self.layers):
            x = layer(x, cache) if number % 2 else layer(x, cache=cache)
        return x


def check_a_recomputed_layer_finds_the_cache_as_it_was(stage):
    twins, calls = Twins(stage, Caching, zerocast={"recompute": {"ratio": 1}}), []
    twins.model.layers[1].up.register_forward_hook(lambda *_: calls.append(1))
    twins.finish()
    assert len(calls) == 2 * twins.batches


def check_a_numpy_array_cannot_be_edited_and_outlives_the_engine(stage):
    twins = Twins(stage).train(1)
    twins.backward()
    arrays = [up(twins.model).data.numpy(), numpy.asarray(up(twins.model).detach()[1]), up(twins.model).grad.numpy()]
    expected = [array.copy() for array in arrays]
    for array in arrays:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(RuntimeError, match="requires grad"):
        up(twins.model).numpy()
    assert torch.ones(2).numpy().flags.writeable
    twins.step()
    twins.finish()
    assert all(map(numpy.array_equal, arrays, expected))


def check_a_copy_of_each_unit_gives_the_same_bits():
    """The plain twin of reading a unit where it was gathered, for a PyTorch that cannot move a storage."""
    results = []
    for can_move in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            for module in (storages, gathering):
                patch.setattr(module, "CAN_MOVE", can_move)
            twins = Twins(3, lambda: models.Checkpointed(False))
            for twins.loss in LOSSES[:4]:
                twins.train(1)
            results.append(copy.deepcopy(twins.model.state_dict()))
            twins.engine.destroy()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_a_step_gathers_each_unit_twice_and_holds_one():
    twins, seen = Twins(3, zero={"prefetch_bucket_size": 0}), []
    twins.model.layers[2].up.register_forward_hook(lambda *_: seen.append(whole(twins.model)))
    up(twins.model).register_hook(lambda _: seen.append(whole(twins.model)))
    twins.train(1)
    before = twins.gathers()
    twins.train(1)
    # The table is gathered again as the head, and is still there when backward begins.
    assert twins.gathers() - before == 2 * (1 + len(twins.model.layers))
    assert [{name.rsplit(".", 2)[0] for name in names} for names in seen[2:]] == [{"layers.2"}, {"layers.1"}]
    assert not whole(twins.model)
    twins.finish()


class Decoder(nn.Module):
    """Laid out as Transformers' Llama is."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(models.TOKENS, models.WIDTH), nn.Embedding(4, models.WIDTH)
        self.layers, self.norm = nn.ModuleList(models.Layer() for _ in range(2)), nn.LayerNorm(models.WIDTH)

    def forward(self, tokens):
        x = self.table(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.norm(self.layers[1](self.layers[0](x)))


class Headed(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.model, self.head = Decoder(), nn.Linear(models.WIDTH, models.TOKENS, bias=False)
        self.head.weight = self.model.table.weight if is_tied else self.head.weight

    def forward(self, tokens):
        return self.head(self.model(tokens[:, :-1])).square().mean()


def modules_by_unit(model):
    found = units.find_units(model, units.find_layers(model, ()))
    return [
        (path, sorted({name.rpartition(".")[0] for name in its})) for path, its in found.items() if "layers" not in path
    ]


def check_the_modules_around_the_layers_are_few_units():
    start, norm, model = ["model.places", "model.table"], "model.norm", Headed()
    order = [*units.find_units(model, units.find_layers(model, ()))]
    assert order == ["model.table", "model.layers.0", "model.layers.1", "head"]
    assert modules_by_unit(model) == [("model.table", start), ("head", ["head", norm])]
    assert modules_by_unit(Headed(is_tied=True)) == [("model.table", [norm, *start])]
    model.model.offsets = nn.ParameterList([torch.zeros(3)])
    model.model.layers[1].up = model.model.layers[0].up
    assert modules_by_unit(model)[0] == ("", ["model.layers.0.up", "model.offsets"])
    with torch.device("meta"):
        model = nn.Module()
        model.table, model.gate = nn.Embedding(1024, 1024), nn.Linear(8, 8)
        model.head, model.scale = nn.Linear(1024, 1024), nn.Linear(8, 8)
    assert modules_by_unit(model) == [("table", ["gate", "table"]), ("head", ["head", "scale"])]


def check_the_head_may_be_read_outside_its_forward():
    def fused(model, batch):
        return Doubled.apply(model.model.forward(batch[:, :-1])[0, 0], model.head.weight).square().mean() / 100

    for is_tied in (False, True):
        Twins(3, lambda is_tied=is_tied: Headed(is_tied), loss=fused).finish()


def check_an_external_parameter_is_whole_for_all_of_forward():
    def build():
        model = Headed()
        zerocast.zero.register_external_parameter(model.model, model.head.weight)
        return model

    twins, seen = Twins(3, build), []
    twins.model.model.layers[1].register_forward_hook(lambda *_: seen.append(type(twins.model.head.weight).is_at_rest))
    twins.finish()
    assert seen == [False] * twins.batches


def check_a_frozen_weight_that_backward_keeps_stays_right():
    class Keeping(Doubled):
        @staticmethod
        def backward(ctx, grad):
            kept.append(ctx.saved_tensors[1])
            return Doubled.backward(ctx, grad)

    class Reader(models.Layer):
        def forward(self, x):
            return super().forward(x) + Keeping.apply(x[0, 0], self.up.weight).mean() / 10

    def build():
        model = models.Tied(Reader)
        up(model).requires_grad_(False)
        return model

    twins, kept = Twins(3, build), []
    twins.train(1)
    torch.testing.assert_close(kept[2], up(twins.plain))
    twins.finish()


def check_a_weight_whose_storage_was_moved_is_gathered_afresh():
    twins = Twins(3).train(1)
    twins.model.share_memory()
    twins.finish()


def check_a_llama_step_copies_no_weight_and_holds_one_unit():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": models.TOKENS}
    for is_tied in (False, True):
        config, held, copies = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=is_tied), set(), []
        twins = Twins(
            3, lambda its=config: LlamaForCausalLM(its), loss=lambda model, x: model(x, labels=x).loss
        ).train()

        def look(*_, twins=twins, held=held):
            held.add(frozenset(slot.unit for slot in twins.engine._state.slots if models.is_whole(slot.parameter)))

        for slot in twins.engine._state.slots:
            slot.parameter.register_hook(look)
            twins.model.get_submodule(slot.name.rpartition(".")[0]).register_forward_hook(look)
        with pytest.MonkeyPatch.context() as patch:
            copy_out = Placement._own_copy
            patch.setattr(Placement, "_own_copy", lambda its, c=copies, f=copy_out: c.append(its.name) or f(its))
            twins.train()
            assert not copies
            assert held == {frozenset([unit]) for unit in range(4 - is_tied)}
            row = twins.model.lm_head.weight[0]
            assert len(copies) == 1, "a view does need a copy"
            del row
        twins.finish()


def check_a_state_dict_gathers_only_what_is_read():
    twins = Twins(3).train(1)
    before, state, plain = twins.gathers(), twins.model.state_dict(), twins.plain.state_dict()
    facts = [
        [(x.shape, x.dtype, x.device, x.stride(), x.is_meta, x.numel()) for x in its.values()] for its in (state, plain)
    ]
    assert (
        facts[0] == facts[1] and twins.model.to("cpu").float() and torch.zeros_like(up(twins.model)).shape == (40, 24)
    )
    assert twins.gathers() == before and not whole(twins.model)
    for name, value in state.items():
        torch.testing.assert_close(value.clone(), plain[name])
        assert len(whole(twins.model)) <= len(list(twins.model.layers[0].parameters()))
    twins.finish()


def check_one_rank_saves_while_the_others_wait(stage):
    twins = Twins(stage).train(1)
    for wait in (dist.barrier, lambda: dist.broadcast_object_list([1]), zerocast.barrier):
        if zerocast.get_rank() == 0:
            state, plain = twins.model.state_dict(), twins.plain.state_dict()
            torch.save(state, file := io.BytesIO())
            torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), plain)
            del state["head.weight"], plain["head.weight"]
            torch.testing.assert_close(load(save(state)), plain)
            (other := models.Tied()).load_state_dict(twins.model.state_dict())
            torch.testing.assert_close(up(other), up(twins.plain))
            assert up(twins.model).detach().numpy() == pytest.approx(up(twins.plain).detach().numpy(), abs=1e-6)
            torch.testing.assert_close(nn.Parameter(up(twins.model).data), up(twins.plain))
        wait()
    twins.finish()


def check_ranks_in_different_calls_are_named(stage):
    twins = Twins(stage)
    with pytest.raises(RuntimeError, match=r"rank 0 waits in a save, while rank 1 waits in a collective of torch\."):
        dist.barrier() if zerocast.get_rank() else twins.engine.save_checkpoint("never")
    twins.finish()


def check_function_transforms(stage):
    twins = Twins(stage).train(1)
    for transform in (torch.func.grad, torch.func.jacrev):
        results = [transform(lambda x, m=m: m.body(x, None).sum())(X) for m in (twins.model, twins.plain)]
        torch.testing.assert_close(*results)
    twins.finish()


def check_a_backward_pass_through_changed_weights_is_refused(stage):
    twins = Twins(stage)
    stale = twins.engine(models.batch_for(0, 0))
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        twins.engine.backward(stale)
    twins.engine.zero_grad()
    twins.finish()


def check_views_outlive_the_engine_and_its_offload(stage):
    twins = Twins(stage).train(1)
    row, expected = twins.both(lambda model: up(model)[2].detach())
    twins.engine.offload_states()
    torch.testing.assert_close(row, expected)
    with pytest.raises(RuntimeError, match="call reload_states"):
        twins.model.table.weight.sum()
    twins.engine.reload_states()
    twins.finish()
    torch.testing.assert_close(row, expected)
    torch.testing.assert_close(twins.model.state_dict(), twins.plain.state_dict())


class Reading:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.read().clone()


def check_a_forked_loader_reads_a_view_or_is_told():
    for stage in (2, 3):
        twins = Twins(stage)
        row = up(twins.model)[0].detach()
        assert torch.equal(next(iter(DataLoader(Reading(lambda row=row: row), num_workers=1)))[0], up(twins.plain)[0])
        with pytest.raises(RuntimeError, match=r"forked process.*cannot read table.weight"):
            next(iter(DataLoader(Reading(lambda twins=twins: twins.model.table.weight.data), num_workers=1)))
        twins.finish()


def check_another_thread_may_run_the_model():
    twins, results = Twins(3), []
    (thread := threading.Thread(target=lambda: results.append(twins.model(models.batch_for(0, 0))))).start()
    thread.join()
    torch.testing.assert_close(results, [twins.plain(models.batch_for(0, 0))])
    twins.finish()


def check_tracing_sharded_weights_is_refused():
    twins, batch = Twins(3), models.batch_for(0, 0)
    with pytest.raises(RuntimeError, match=r"TorchScript cannot gather table\.weight"):
        torch.jit.trace(twins.model, batch)
    torch.testing.assert_close(torch.jit.trace(copy.deepcopy(twins.model), batch)(batch), twins.plain(batch))
    twins.finish()


def check_backward_passes_on_the_keywords_of_later_pytorchs():
    twins = Twins(3)
    with mock.patch("zerocast.plain_backward._plain_backward") as plain:
        torch.autograd.backward(torch.ones((), requires_grad=True), a_later_keyword=True)
    assert plain.call_args.kwargs["a_later_keyword"]
    twins.finish()


def check_a_compiled_model():
    for stage in (2, 3):
        twins = Twins(stage)
        compiled = torch.compile(twins.model, backend="aot_eager")
        twins.loss = lambda model, batch, c=compiled, t=twins: (c if model is t.model else model)(batch)
        twins.finish()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run(CHECKS)
