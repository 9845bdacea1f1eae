"""Tensor parallelism against one plain process. Prints, for each case, "ok" or what went wrong.

The arguments are the degree, and then "all" for the slow cases too, or words of the cases' names.
"""

import copy
import json
import sys
import traceback
import warnings

import peft
import pytest
import torch
import transformers
import zerocast
from torch import nn
from torch.nn import functional
from zerocast.mesh import Axis
from zerocast.parallel.vocabulary import Deferred
from zerocast.splits import split_of

zerocast.init_distributed()
RANK, DEGREE, WORDS = zerocast.comm.get_rank(), int(sys.argv[1]), sys.argv[2:]
LAYERS = 2
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": LAYERS, "vocab_size": 64, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": DEGREE, "pad_token_id": 40, "eos_token_id": None}
TOKENS = torch.randint(61, (2, 8), generator=torch.Generator().manual_seed(0))
TOKENS[0, 2], TOKENS[1, 3] = 40, 60
LABELS = TOKENS.masked_fill(torch.arange(8) < 2, -100)
CASES, SLOW_CASES, collectives, engines = {}, {}, [], []


def case(function=None, /, slow=False, **variants):
    def add(function):
        named = {f"{function.__name__}: {name}": value for name, value in variants.items()} or {function.__name__: {}}
        (SLOW_CASES if slow else CASES).update({name: (function, options) for name, options in named.items()})
        return function

    return add(function) if function else add


def record(name):
    plain = getattr(Axis, name)

    def recorded(axis, tensor, *others):
        if tensor.dtype != torch.long:  # not the check that the ranks have the same batch
            collectives.append((name, tensor.numel()))
        return plain(axis, tensor, *others)

    setattr(Axis, name, recorded)


def stirred(model):
    """No parameter is constant, so that a slice in the wrong place shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.train()


def build(kind="llama", lora=None, **options):
    torch.manual_seed(0)
    sizes = SIZES if kind not in ("bloom", "gpt2") else {"vocab_size": 64, "n_layer": LAYERS, "n_head": 4}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))
    return stirred(peft.get_peft_model(model, peft.LoraConfig(r=4, **lora)) if lora else model)


def start(model, stage=1, section=None, **others):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": zero}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    config |= {"tensor_parallel": {"autotp_size": DEGREE} | (section or {})}
    engines.append(zerocast.initialize(model=model, config=config | others)[0])
    return engines[-1]


def own_loss(model):
    return model(input_ids=TOKENS, labels=LABELS).loss


def assert_close(ours, expected, name=""):
    assert ours.shape == expected.shape, name
    assert (ours - expected).norm() <= 1e-4 * expected.norm() + 1e-6, name


def train_both(model, loss_of=own_loss, prepare=lambda engine: None, **options):
    """Two steps, each tensor's change compared. Returns the engine and its plain twin."""
    plain, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    engine = start(model, **options)
    prepare(engine)
    for step in range(2):
        torch.manual_seed(step)
        (expected := loss_of(plain)).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.manual_seed(step)
        collectives.clear()
        engine.backward(loss := loss_of(engine))
        made = list(collectives)
        engine.step()
        assert_close(loss.detach(), expected.detach(), "the loss")
    ours = model.state_dict()
    for name, theirs in plain.state_dict().items():
        assert_close(ours[name] - before[name], theirs - before[name], name)
    collectives[:] = made
    return engine, plain


def split_names(model):
    return {".".join(name.split(".")[-2:]) for name, its in model.named_parameters() if split_of(its)}


def specs(*rules, **others):
    layer_specs = [{"patterns": [pattern], "partition_type": kind, **more} for pattern, kind, more in rules]
    return {"partition_config": {"layer_specs": layer_specs, **others}}


ALL_LINEAR = {"target_modules": "all-linear"}
MIXTRAL = {"kind": "mixtral", "num_local_experts": 4}


@case(llama={}, lora={"lora": ALL_LINEAR}, mixtral=MIXTRAL, frozen_inputs={"lora": {"target_modules": ["v_proj"]}})
def a_block_sums_once_each_way(**options):
    train_both(build(**options))
    sums, states = [size for name, size in collectives if name == "all_reduce_"], TOKENS.numel() * 32
    # The embedding sums in forward and the head in backward. Nothing before the first adapter needs a gradient.
    assert len(sums) == 4 * LAYERS + 2 - ("lora" in options), sums
    assert set(sums) <= {states, states + 2 * TOKENS.numel()}, sums
    assert [size for name, size in collectives if name == "all_gather"] == [2 * TOKENS.numel()], collectives


@case(
    biases={"attention_bias": True, "mlp_bias": True},
    tied={"tie_word_embeddings": True},
    odd_vocabulary={"vocab_size": 61},
    odd_and_tied={"vocab_size": 61, "tie_word_embeddings": True},
    scaled_and_capped={"kind": "gemma2"},
    head_with_a_bias={"kind": "phi", "vocab_size": 61},
)
def the_loss_needs_no_whole_logits(**options):
    engine, _ = train_both(build(**options), stage=3)
    assert max(size for name, size in collectives if name == "all_gather") == 2 * TOKENS.numel()
    assert ("lm_head.weight" in split_names(engine.module) or "embed_tokens.weight" in split_names(engine.module)) == (
        "vocab_size" not in options
    )


def shifted(model):
    labels = functional.pad(LABELS, (0, 1), value=-100)[:, 1:].contiguous()
    return model(input_ids=TOKENS, labels=TOKENS, shift_labels=labels, num_items_in_batch=torch.tensor(37)).loss


def sliced(model):
    logits = model(input_ids=TOKENS).logits[..., :-1, :].contiguous() / 0.7
    return functional.cross_entropy(logits.flatten(0, 1), LABELS[:, 1:].flatten(), reduction="none").square().mean()


def read_too(model):
    output = model(input_ids=TOKENS, labels=LABELS)
    with torch.no_grad():
        best = output.logits.argmax(-1)
    assert len(output.logits.tolist()[0][0]) == output.logits.shape[-1]
    return output.loss + output.logits.logsumexp(-1).square().mean() / 10 + best.float().mean()


def edited(model):
    logits = model(input_ids=TOKENS).logits
    logits[:, -1].mul_(3)
    logits[..., 5] = 0
    return functional.cross_entropy(logits.flatten(0, 1), LABELS.flatten(), label_smoothing=0.1)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def in_a_function(model):
    return Squares.apply(model(input_ids=TOKENS).logits)


def nothing_to_learn(model):
    return model(input_ids=TOKENS, labels=TOKENS * 0 - 100, num_items_in_batch=3).loss


@case(
    **{its.__name__: {"loss_of": its} for its in (shifted, sliced, read_too, edited, in_a_function, nothing_to_learn)}
)
def logits_pass_for_whole_ones(loss_of):
    train_both(build(vocab_size=61), loss_of)
    gathers = [size for name, size in collectives if name == "all_gather" and size > 2 * TOKENS.numel()]
    assert len(gathers) == (loss_of in (read_too, edited, in_a_function))


@case
def the_plain_twin_gathers_the_logits_at_once():
    section = {"vocab_parallel_lm_head": False, "vocab_parallel_embedding": False}
    engine, _ = train_both(build(), section=section)
    assert type(engine(input_ids=TOKENS).logits) is torch.Tensor
    assert "embed_tokens.weight" not in split_names(engine.module)


class FusedLoss(nn.Module):
    """Reads the head's weight and never calls the head, as TRL and Liger do."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self):
        weight, states = self.inner.lm_head.weight, self.inner.model(TOKENS)[0]
        return functional.cross_entropy(
            functional.linear(states, weight).flatten(0, 1), LABELS.flatten()
        ) + Squares.apply(weight)


@case(even={}, odd_and_tied={"vocab_size": 61, "tie_word_embeddings": True})
def a_fused_loss_sees_the_whole_head(**options):
    train_both(FusedLoss(build(**options)), lambda model: model(), stage=3)


@case(
    with_a_head={"lora": {"target_modules": ["q_proj", "o_proj", "down_proj", "lm_head"]}},
    biases={"lora": {"target_modules": ["q_proj", "o_proj"], "lora_bias": True}, "attention_bias": True},
    odd_head={"lora": {"target_modules": ["k_proj", "lm_head", "embed_tokens"]}, "vocab_size": 61},
    saved_modules={"lora": ALL_LINEAR | {"modules_to_save": ["lm_head", "embed_tokens"]}},
    experts=MIXTRAL | {"lora": {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}},
)
def lora_is_split_to_match_and_merges(**options):
    engine, plain = train_both(build(**options), stage=2)
    assert any("default" in name for name in split_names(engine.module))
    model = engine.module
    engine.destroy()
    with torch.no_grad():
        assert_close(model.merge_and_unload()(TOKENS).logits, plain(TOKENS).logits)


def checkpointed(reentrant):
    return lambda engine: engine.module.gradient_checkpointing_enable({"use_reentrant": reentrant})


RECOMPUTATIONS = {
    "reentrant": {"prepare": checkpointed(True)},
    "not_reentrant": {"prepare": checkpointed(False)},
    "by_the_config": {"zerocast": {"recompute": {"strategy": "uniform", "ratio": 1}}},
}


@case(**RECOMPUTATIONS)
def recomputation_changes_nothing(**options):
    train_both(build("qwen3"), stage=3, **options)
    assert sum(name == "all_reduce_" for name, _ in collectives) > 4 * LAYERS + 2


@case
def dropout_between_blocks_is_that_of_one_process():
    train_both(build("starcoder2", residual_dropout=0.0, embedding_dropout=0.3))


@case
def a_plan_that_overlooks_a_mean_over_features_gathers_them():
    model = build("olmo2")
    model.tp_plan |= {f"model.layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"}
    model.tp_plan["model.layers.*.self_attn.o_proj"] = "rowwise"
    engine, _ = train_both(model)
    assert "q_proj.weight" in split_names(engine.module)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


@case
def a_pipelines_layers_are_split():
    torch.manual_seed(0)
    layers, x = [nn.Linear(8, 8), Residual(), Residual()], TOKENS / 30
    plain, stages = nn.Sequential(*copy.deepcopy(layers)), zerocast.comm.get_world_size() // DEGREE
    module = zerocast.pipe.PipelineModule(
        layers, stages, loss_fn=functional.mse_loss, partition_method=[[3], [1, 2]][stages - 1]
    )
    engine = start(module, section=specs((r".*\.up\.", "column", {}), (r".*\.down\.", "row", {})))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(3):
        (expected := functional.mse_loss(plain(x), -x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert float(engine.train_batch(iter([(x, -x)]))) == pytest.approx(expected.item(), rel=1e-4)
    assert ("up.weight" in split_names(module)) == engine.is_last_stage()


@case(slow=True, even={}, odd_and_tied={"vocab_size": 61, "tie_word_embeddings": True})
def trls_fused_head_matches(**options):
    from trl.trainer.utils import add_fused_lm_head

    def loss_of(model):
        if not vars(inner := getattr(model, "module", model)).get("forward"):
            add_fused_lm_head(inner)
        return model(input_ids=TOKENS, labels=LABELS, fused_lm_head=True).loss

    train_both(build(**options), loss_of, stage=3)


@case(**RECOMPUTATIONS)
def dropout_agrees_between_blocks_and_differs_within(prepare=lambda engine: None, **options):
    def gradients(prepare, **options):
        model = build(attention_dropout=0.5, lora=ALL_LINEAR | {"lora_dropout": 0.2})
        model.set_attn_implementation("eager")
        model.enable_input_require_grads()
        engine, weights = start(model, **options), []
        prepare(engine)
        attention = model.base_model.model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _module, _inputs, outputs: weights.append(outputs[1]))
        for step in range(2):
            torch.manual_seed(step + 10 * RANK)
            output = engine(input_ids=TOKENS, labels=LABELS, output_hidden_states=True)
            engine.backward(output.loss)
            engine.step()
        states, masks = map(engine.mesh.tensor.all_gather, (output.hidden_states[-1], (weights[0] > 0).float()))
        assert torch.equal(states[0], states[1])
        assert not torch.equal(masks[0], masks[1])
        return torch.cat([its.flatten() for name, its in model.state_dict().items() if "lora" in name])

    assert_close(gradients(prepare, **options), gradients(lambda engine: None))


@case(even={}, odd={"vocab_size": 61})
def generation_matches_and_samples_agree(**options):
    model = build(**options).eval()
    plain, engine = copy.deepcopy(model), start(model, stage=3)
    for more in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        asked = {"max_new_tokens": 4, "attention_mask": torch.ones_like(TOKENS)} | more
        assert torch.equal(model.generate(TOKENS, **asked), plain.generate(TOKENS, **asked))
    torch.manual_seed(RANK)
    sampled = model.generate(TOKENS, do_sample=True, max_new_tokens=4)
    torch.manual_seed(RANK - RANK % DEGREE)
    assert torch.equal(sampled, plain.generate(TOKENS, do_sample=True, max_new_tokens=4))
    with torch.no_grad():
        output = engine(input_ids=TOKENS, use_cache=True)
    assert not isinstance(output.logits, Deferred)
    assert output.cache.layers[0].keys.shape[1] == 1


GPT2 = specs(
    (r".*c_attn\.weight", "column", {"shape": [3, -1]}), (r".*c_fc\.weight", "column", {}), (r".*c_proj\.", "row", {})
)
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
NO_MLP = specs((r".*mlp\.", "skip", {}), (".*", "row", {"model_types": ["gpt2"]}))
ONLY_MLP = specs((".*(gate|up)_proj", "column", {}), (".*down_proj", "row", {}), use_default_specs=False)


@case(
    gpt2={"model": {"kind": "gpt2", "n_embd": 32} | NO_DROPOUT, "section": GPT2, "split": "c_attn.bias"},
    bloom={
        "model": {"kind": "bloom", "hidden_size": 32},
        "section": {"preset_model": "bloom"},
        "split": "dense.weight",
    },
    phi3={"model": {"kind": "phi3"}, "section": {"preset_model": "phi3"}, "split": "qkv_proj.weight"},
    llama={"model": {"kind": "qwen3"}, "section": {"preset_model": "llama"}, "split": "q_proj.weight"},
    skip={"model": {}, "section": NO_MLP, "split": "q_proj.weight", "whole": "up_proj.weight"},
    alone={"model": {"kind": "qwen3"}, "section": ONLY_MLP, "split": "up_proj.weight", "whole": "q_proj.weight"},
    embedding={"model": {}, "section": specs((".*embed_tokens", "column", {})), "split": "embed_tokens.weight"},
)
def specs_and_presets_override_the_plan(model, section, split, whole="norm.weight"):
    engine, _ = train_both(build(**model), section=section)
    assert split in (names := split_names(engine.module))
    assert whole not in names
    if "preset_model" in section:  # Phi-3's own plan gathers after every layer of columns
        assert sum(name == "all_gather" for name, _ in collectives) <= 1


DORA = ALL_LINEAR | {"use_dora": True}
DORA_HEAD = DORA | {"target_modules": ["o_proj", "lm_head"]}


@case(biases={"attention_bias": True, "mlp_bias": True})
@case(
    slow=True,
    stage_0={"stage": 0},
    stage_1={"stage": 1, "lora": DORA | {"lora_dropout": 1e-9}, "mlp_bias": True},  # PEFT's other path, with no drops
    stage_2={"stage": 2, "lora": DORA_HEAD},
    odd_head={"lora": DORA_HEAD, "vocab_size": 61},
    gathered={"kind": "phi3"},
    packed={"kind": "phi3", "section": {"preset_model": "phi3"}},
    transposed={"kind": "gpt2", "n_embd": 32, "section": GPT2} | NO_DROPOUT,
    recomputed={"prepare": checkpointed(False)},
)
def dora_matches_and_merges(stage=3, lora=DORA, section=None, prepare=lambda engine: None, **options):
    engine, plain = train_both(build(lora=lora, **options), stage=stage, section=section, prepare=prepare)
    model, merged = engine.module, dict(plain.merge_and_unload().named_parameters())
    assert any("lora" in name and split_of(its) for name, its in model.named_parameters())
    for bucket in engine.iter_weights(merge_lora=True, to_rank=0):
        for name, weight in bucket:
            assert_close(weight, merged[name].detach(), name)
    engine.destroy()
    with torch.no_grad():
        assert_close(model.merge_and_unload()(TOKENS).logits, plain(TOKENS).logits)


class Odd(nn.Module):
    """The styles that no model of Transformers has at present."""

    _tp_plan = {  # noqa: RUF012
        "norm": "sequence_parallel",
        "both": "packed_colwise",
        "out": "packed_rowwise",
        "wide": "colwise_rep",
        "narrow": "rowwise_rep",
        "total": "all_reduce",
        "total.scales": "colwise",
    }

    def __init__(self):
        super().__init__()
        self.norm, self.both, self.out = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.wide, self.narrow, self.total = nn.Linear(8, 12), nn.Linear(12, 8), Total()

    def forward(self, x):
        gate, up = self.both(input=self.norm(x)).chunk(2, -1)
        return self.narrow(self.wide(self.out(torch.cat([gate * up, up], -1))).sin()) * self.total(x)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return (x[..., None] * self.scales).cos().sum(-1) / 8


@case
def the_other_styles_work():
    torch.manual_seed(0)
    engine, _ = train_both(stirred(Odd()), lambda model: model(TOKENS / 30).square().mean())
    assert {"both.bias", "out.weight", "wide.weight", "narrow.weight", "total.scales"} <= split_names(engine.module)


@case
def ranks_share_a_kv_head_where_the_plan_says_so():
    model = build("qwen2", num_key_value_heads=DEGREE // 2)
    model.tp_plan |= {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "kv"}
    train_both(model)


@case
def a_second_engine_takes_the_model_as_it_is():
    engine, plain = train_both(build())
    for model in (copy.deepcopy(engine.module), engine.module):
        assert_close(own_loss(start(model)).detach(), own_loss(plain).detach())


def with_an_activation(activation):
    model = build()
    model.model.layers[0].mlp.act_fn = activation
    return model


def with_a_fused_mlp():
    model = build()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: functional.linear(mlp.up_proj(x), mlp.down_proj.weight)
    return model


def with_a_new_style():
    model = build()
    model._tp_plan["lm_head"] = "diagonal"
    return model


def refusal(message, section=None, model=build, **options):
    return {"message": message, "section": section, "model": lambda: model(**options)}


@case(
    heads=refusal(
        f"is {DEGREE}, which does not divide the 9 heads or the 3 KV heads of LlamaForCausalLM; the nearest that works "
        f"is {'1 or 3' if DEGREE == 2 else '3$'}",
        num_attention_heads=9,
        num_key_value_heads=3,
        hidden_size=36,
    ),
    kv_heads=refusal("does not divide the 1 KV heads of .* is 1$", num_key_value_heads=1),
    features=refusal("does not divide the 49 features of gate_proj", intermediate_size=49),
    no_plan=refusal("GPT2LMHeadModel has no plan .* set autotp_size to 1", kind="gpt2", n_embd=32),
    preset=refusal("preset_model is 'chatglm'; there are llama", {"preset_model": "chatglm"}),
    key=refusal("partition_config has no key layers", {"partition_config": {"layers": []}}),
    kind=refusal(r"layer_specs\[0\].partition_type is 'both'", specs(("x", "both", {}))),
    pattern=refusal("no regular expression", specs(("(", "row", {}))),
    shape=refusal("does not fit model.layers.0.mlp.up_proj", specs((".*up_proj", "column", {"shape": [5, -1]}))),
    norm=refusal("neither a linear layer nor an embedding", specs((".*norm", "row", {}))),
    one_end=refusal(
        "q_proj is split by columns, but no layer beside it by rows",
        specs((".*q_proj", "column", {}), use_default_specs=False),
    ),
    strict=refusal("strict_mode is set, and nothing says how", specs(strict_mode=True, use_default_specs=False)),
    variant=refusal("has a ALoraLinearVariant; only plain LoRA", lora=ALL_LINEAR | {"alora_invocation_tokens": [1]}),
    style=refusal("gives lm_head the style 'diagonal'", model=with_a_new_style),
    overlooked=refusal(
        "mixes this rank's features with act_fn.0.weight",
        model=with_an_activation,
        activation=nn.Sequential(nn.PReLU()),
    ),
    reduced=refusal("takes a Softmax over features", model=with_an_activation, activation=nn.Softmax(-1)),
    fused=refusal("model.layers.0.mlp is split over tensor ranks, but did not call", model=with_a_fused_mlp),
)
def bad_input_is_named(message, section, model):
    with pytest.raises((ValueError, RuntimeError), match=message):
        own_loss(start(model(), section=section))


@case
def a_token_outside_the_vocabulary_is_named():
    engine = start(build())
    with pytest.raises(RuntimeError, match="a token is outside the vocabulary of 64"):
        engine(input_ids=TOKENS + 10)
    with pytest.raises(RuntimeError, match="a label is outside the vocabulary of 64"):
        engine(input_ids=TOKENS, labels=TOKENS + 10)
    with pytest.raises(RuntimeError, match="vocab_parallel_lm_head to false"):
        engine(input_ids=TOKENS, labels=TOKENS).logits.retain_grad()


@case(slow=True)
def compiled_layers_match():
    model = build("qwen3", use_cache=False)
    train_both(model, stage=3, prepare=lambda engine: engine.compile(backend="aot_eager"))


@case(slow=True, bf16={"bf16": {"enabled": True}}, autocast={"torch_autocast": {"enabled": True, "dtype": "bf16"}})
def sixteen_bits_are_close(**options):
    model = build(**MIXTRAL, lora=ALL_LINEAR)
    expected, engine = own_loss(model).item(), start(model, **options)
    losses = []
    for _ in range(3):
        engine.backward(loss := own_loss(engine))
        engine.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(expected, rel=0.02)
    assert losses[2] < losses[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    record("all_reduce_")
    record("all_gather")
    outcomes = {}
    for name, (function, options) in (CASES | (SLOW_CASES if WORDS else {})).items():
        if WORDS in ([], ["all"]) or any(word in name for word in WORDS):
            try:
                outcomes[name] = function(**options) or "ok"
            except (Exception, pytest.fail.Exception):  # the test reports all that fail, and not only the first
                outcomes[name] = traceback.format_exc(-4)
            while engines:
                engines.pop().destroy()
    if RANK == 0:
        print(json.dumps(outcomes))
