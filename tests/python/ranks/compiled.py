"""`engine.compile`, beside plain PyTorch. Rank 0 prints the name of each check that passes."""

import copy
import functools
import itertools
import pickle
import tempfile
import warnings

import models
import pytest
import torch
import zerocast
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from twins import Twins, checks_in, common_folder, run
from zerocast.gathering import Gatherer
from zerocast.placement import Placement
from zerocast.utils import safe_get_full_fp32_param

EVERY_LAYER = {"zerocast": {"recompute": {"strategy": "uniform", "ratio": 1}}}


def compiled(stage, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    twins = Twins(stage, **options)
    twins.compiler = CompileCounterWithBackend(backend)
    twins.engine.compile(twins.compiler, {"fullgraph": fullgraph})
    return twins


def steady_step(twins):
    """Its gathers, the most layers that were whole at once, and the weights that were copied out of the pool."""
    twins.train(2 * twins.accumulation)
    before, most, copied = twins.gathers(), [0], []
    layers = [its for its in twins.model.modules() if isinstance(its, models.Layer) or "Decoder" in type(its).__name__]
    fetch, own_copy = Gatherer.fetch, Placement._own_copy

    def counting_fetch(gatherer, slots):
        fetch(gatherer, slots)
        most.append(sum(any(map(models.is_whole, layer.parameters())) for layer in layers))

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("fail_on_recompile"):
        patch.setattr(Gatherer, "fetch", counting_fetch)
        patch.setattr(Placement, "_own_copy", lambda its: (copied.append(its.name), own_copy(its)))
        twins.train(twins.accumulation)
    return twins.gathers() - before, max(most), copied


def assert_like_eager(stage, graphs, backend="aot_eager", **options):
    eager = Twins(stage, **options)
    gathers, most, copied = steady_step(eager)
    eager.engine.destroy()
    twins = compiled(stage, backend, **options)
    found = steady_step(twins)
    assert twins.compiler.frame_count == graphs, twins.compiler.frame_count
    assert found[0] <= gathers and found[1] <= most and len(found[2]) <= len(copied), (found, gathers, most, copied)
    twins.finish()
    return found


def check_like_layers_share_a_graph_and_no_weight_is_kept(stage):
    _, most, copied = assert_like_eager(stage, graphs=3, accumulation=2)  # the table, a layer and the head
    assert (most, copied) == (stage == 3, [])


def check_recomputed_layers_use_the_same_graph(stage):
    assert_like_eager(stage, graphs=3, **EVERY_LAYER)


def check_frozen_weights_beside_adapters():
    for more in ({}, EVERY_LAYER):
        chosen = lambda model: [its for its in model.parameters() if its.requires_grad]  # noqa: E731
        assert_like_eager(3, graphs=4, model=models.lora, chosen=chosen, **more)  # the first input needs no gradient


def check_the_models_own_checkpoints():
    assert_like_eager(3, graphs=3, model=lambda: models.Checkpointed(False))
    assert_like_eager(3, graphs=5, model=lambda: models.Checkpointed(True))  # two for passes without gradients


def check_a_layer_whose_graph_breaks():
    class Broken(models.Layer):
        def forward(self, x):
            inner = self.up(self.norm(x)).tanh()
            return x + torch.compiler.disable(self.down.forward, recursive=False)(inner)

    twins = compiled(3, fullgraph=False, model=lambda: models.Tied(Broken))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know")
        assert steady_step(twins)[1:] == (1, [])
    twins.finish()


def check_a_layer_that_edits_its_weight():
    class Clamped(models.Layer):
        def forward(self, x):
            self.up.bias.data.clamp_(-0.05, 0.05)
            return super().forward(x) * self.norm.weight.detach()

    class Assigned(models.Layer):
        def forward(self, x):
            self.up.bias.data = self.up.bias.data.clamp(-0.05, 0.05)
            return super().forward(x)

    for stage, layer in itertools.product((2, 3), (Clamped, Assigned)):
        twins = compiled(stage, fullgraph=layer is Clamped, model=lambda layer=layer: models.Tied(layer))
        twins.both(lambda model: model(models.batch_for(0, 0)))
        assert all(its.up.bias.abs().max() <= 0.05 for its in twins.model.layers)
        twins.finish()


def check_a_model_without_layers():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(models.TOKENS, models.WIDTH), models.Layer()

        def forward(self, tokens):
            return self.layer(self.table(tokens)).square().mean()

    assert_like_eager(3, graphs=1, model=Flat)


def check_names_copies_and_checkpoints_stay():
    twins = compiled(3).train()
    assert list(twins.model.state_dict()) == list(twins.plain.state_dict())
    batch, graphs = models.batch_for(0, 0), twins.compiler.frame_count
    for twin in (copy.deepcopy(twins.model), pickle.loads(pickle.dumps(twins.model))):
        torch.testing.assert_close(twin(batch), twins.plain(batch))
    assert twins.compiler.frame_count == graphs
    with common_folder() as folder:
        twins.engine.save_checkpoint(folder)
        eager = Twins(2)
        eager.engine.load_checkpoint(folder)
    for ours, theirs in zip(twins.model.parameters(), eager.model.parameters(), strict=True):
        assert torch.equal(safe_get_full_fp32_param(ours), theirs)
    eager.engine.destroy()
    twins.finish()
    assert not any("forward" in vars(module) for module in twins.model.modules())


def check_a_new_plan_and_a_pass_before_the_step():
    twins = compiled(3).train()
    twins.backward()
    torch.testing.assert_close(*twins.both(lambda model: model(models.batch_for(0, 0))))  # parameters have a `grad` now
    twins.step()
    graphs = twins.compiler.frame_count
    twins.engine._planner.move()
    assert steady_step(twins)[1:] == (1, [])
    assert twins.engine.is_compiled and twins.compiler.frame_count == graphs
    assert type(twins.model.layers[0].forward).__name__ == "Compiled"
    twins.finish()


def check_bad_arguments_change_nothing():
    twins = Twins(3)
    for words, options in {
        "DeepCompile": {"schedule": []},
        "compiled_autograd_enabled": {"compiled_autograd_enabled": True},
        "nonsense": {"backend": "nonsense"},
        "colour": {"compile_kwargs": {"colour": 1}},
    }.items():
        with pytest.raises(Exception, match=words):
            twins.engine.compile(**options)
    assert not twins.engine.is_compiled
    twins.finish()


def llama(layers=3):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=models.TOKENS, initializer_range=0.2, **sizes))


def llama_loss(model, batch, use_cache=False):
    return model(batch, labels=batch, use_cache=use_cache).loss


def check_llama():
    assert assert_like_eager(3, graphs=4, model=llama, loss=llama_loss)[1:] == (1, [])
    twins = compiled(3, model=llama, loss=llama_loss)
    ours, plain = twins.both(lambda model: model.generate(models.batch_for(0, 0), max_new_tokens=4))
    assert torch.equal(ours, plain) and twins.compiler.frame_count == 0
    twins.finish()


def check_llama_with_its_own_checkpoints():
    def checkpointed(reentrant):
        (model := llama()).activation_checkpointing_enable({"use_reentrant": reentrant})
        return model

    for reentrant in (False, True):  # the first pass of the latter has no gradients
        assert_like_eager(3, graphs=4 + reentrant, model=functools.partial(checkpointed, reentrant), loss=llama_loss)


def check_slow_layers_that_fill_a_cache_are_all_compiled():
    twins = compiled(3, "eager", model=lambda: llama(10), loss=lambda model, batch: llama_loss(model, batch, True))
    with pytest.warns(UserWarning, match="use_cache=False"):
        steady_step(twins)
    assert twins.compiler.frame_count == 10 + 3
    twins.finish()


def check_slow_inductor():
    with tempfile.TemporaryDirectory() as cache, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", cache)
        patch.setattr("torch._inductor.config.compile_threads", 1)
        assert assert_like_eager(3, graphs=3, backend="inductor")[1:] == (1, [])
        assert_like_eager(2, graphs=3, backend="inductor", **EVERY_LAYER)


def check_slow_a_pipeline():
    import pipelines

    model, expected = pipelines.train_plainly(4, 2)
    for schedule in ("1f1b", "zero-bubble"):
        torch.compiler.reset()
        engine = pipelines.start(pipelines.config_for(3, 4, pipeline={"schedule": schedule}), num_stages=2)
        engine.compile(compiler := CompileCounterWithBackend("aot_eager"))
        data = map(pipelines.batch, range(8))
        torch.testing.assert_close(torch.stack([engine.train_batch(data) for _ in expected]), expected)
        pipelines.assert_same_change(engine, model)
        assert compiler.frame_count
        engine.destroy()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
