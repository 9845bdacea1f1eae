"""Expert parallelism beside one plain process. A check's name says how many ranks it needs."""

import copy
import functools
import hashlib

import pytest
import torch
import twins
import zerocast
from torch import nn
from zerocast.parallel import experts_dispatch
from zerocast.splits import split_of
from zerocast.utils import safe_get_full_fp32_param

VOCABULARY = 48
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "use_cache": False}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 4},  # biases, and matrices that are stored the other way round
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "llama": {},
    "qwen3": {"head_dim": 4},
}


def tiny(family="mixtral", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)).train()


def tokens_for(number):
    """Of several lengths, some of which no tensor group divides."""
    return torch.randint(VOCABULARY, (1, 5 + number % 3), generator=torch.Generator().manual_seed(number))


def language_loss(model, number):
    return model(input_ids=(tokens := tokens_for(number)), labels=tokens).loss


def whole(parameter):
    """Of the master weights."""
    values = safe_get_full_fp32_param(parameter)
    return split.gather(values) if (split := split_of(parameter)) else values


def engine_for(model, stage, degree=2, keys=None, **config):
    config = twins.config_for(stage, expert_parallel={"enabled": True, "autoep_size": degree} | (keys or {}), **config)
    optimizer = twins.sgd(its for its in model.parameters() if its.requires_grad)
    return zerocast.initialize(model=model, optimizer=optimizer, config=config)[0]


class Pair:
    def __init__(self, model, stage, loss=language_loss, **config):
        self.model, self.plain, self.loss, self.batches = model, copy.deepcopy(model), loss, 0
        self.start = {name: its.detach().clone() for name, its in model.named_parameters()}
        self.optimizer = twins.sgd(its for its in self.plain.parameters() if its.requires_grad)
        self.engine = engine_for(model, stage, **config)
        self.data = self.engine.mesh.data

    def train(self, steps=2):
        for _ in range(steps):
            self.engine.backward(self.loss(self.model, self.batches + self.data.index))
            self.engine.step()
            for replica in range(self.data.size):
                if (loss := self.loss(self.plain, self.batches + replica)).requires_grad:  # unless it has no tokens
                    (loss / self.data.size).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.batches += self.data.size
        return self

    def check(self, within=1e-4):
        """Each tensor by itself, since a large change elsewhere would hide a wrong one."""
        assert any(map(split_of, self.model.parameters()))
        for name, parameter in self.model.named_parameters():
            expected = self.plain.get_parameter(name).detach()
            error, change = (whole(parameter) - expected).norm(), (expected - self.start[name]).norm()
            assert error <= within * change + 1e-6, f"{name} is off by {error:.3g}, of {change:.3g}"
        return self

    def finish(self):
        self.train().check().engine.destroy()


class Stacked(nn.Module):
    """Experts without Transformers' interface. Their forward skips those that get no token."""

    def __init__(self, count=4):
        super().__init__()
        self.num_experts = count
        self.inner, self.outer = (nn.Parameter(torch.randn(count, *shape) / 4) for shape in ((16, 8), (8, 16)))
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, tokens, chosen, weights):
        result = torch.zeros_like(tokens)
        for expert in (its for its in chosen.unique() if its < self.num_experts):
            token, choice = torch.where(chosen == expert)
            output = (tokens[token] @ self.inner[expert]).tanh() @ self.outer[expert] * self.gain
            result = result.index_add(0, token, output * weights[token, choice, None])
        return result


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 2), experts

    def forward(self, tokens, chosen):
        return tokens + self.experts(tokens, chosen, self.router(tokens).sigmoid())


class Directed(nn.Module):
    """Its caller chooses the experts."""

    def __init__(self, make_experts=Stacked, is_planned=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(make_experts()) for _ in range(2))
        self._ep_plan = {"layers.*.experts": "ep_dispatch_experts"} if is_planned else {}
        for name, parameter in self.layers[0].experts.named_parameters() if is_planned else ():
            self._ep_plan[f"layers.*.experts.{name}"] = (
                "grouped_gemm" if parameter.dim() > 1 else "replicated_with_grad_allreduce"
            )

    def forward(self, tokens, chosen):
        for layer in self.layers:
            tokens = layer(tokens, chosen)
        return tokens.square().sum() / 100


def common_experts():
    experts = tiny().model.layers[0].mlp.experts
    experts.config._experts_implementation = "eager"
    return experts


BY_PATTERN = {"moe_layer_pattern": r"layers\.\d+"}
# For two ranks in turn. All go to rank 0; all go to rank 1, which has no tokens of its own; 4 means no expert.
CHOICES = [[[0, 1], [1, 0]], [[0, 1]], [[3, 2], [2, 3], [3, 2]], [], [[0, 4], [4, 4], [3, 1]], [[4, 2]]]


def directed_loss(model, number):
    chosen = torch.tensor(CHOICES[number % len(CHOICES)], dtype=torch.long).view(-1, 2)
    tokens = torch.randn(len(chosen), 16, generator=torch.Generator().manual_seed(number))
    return model(tokens, chosen)


def with_lora(family, rank, **changes):
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return get_peft_model(tiny(family, **changes), LoraConfig(r=rank, lora_alpha=2, init_lora_weights=False, **targets))


def check_2_router_loss(stage):
    pair = Pair(tiny(output_router_logits=True, router_aux_loss_coef=0.5), stage)
    assert pair.model.model.layers[0].mlp.experts.down_proj.shape == (2, 16, 24)
    pair.train()
    assert (pair.engine.figures()["gathers"]["count"] > 0) == (stage == 3)
    pair.finish()


def check_2_biases_shared_experts_and_the_plain_twin():
    grouped_mm = torch.nn.functional.grouped_mm
    for family, is_grouped in ("gpt_oss", True), ("gpt_oss", False), ("qwen2_moe", True), ("mixtral", False):
        pair, products = Pair(tiny(family), 3, keys={"use_grouped_mm": is_grouped}).train().check(), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch.nn.functional, "grouped_mm", lambda *a, to=products, **k: to.append(1) or grouped_mm(*a, **k)
            )
            language_loss(pair.model, 1)
        assert len(products) == 4 * is_grouped
        pair.engine.destroy()


def check_2_idle_ranks_and_experts(stage):
    for make_experts in Stacked, common_experts:
        recompute = {"recompute": {"every_n_layers": 1}} if stage % 2 else {}
        Pair(Directed(make_experts, True), stage, directed_loss, zerocast=recompute).train(1).finish()


def check_2_lora():
    Pair(with_lora("mixtral", 12), 3).finish()
    # With one expert a rank, PEFT takes another way.
    pair = Pair(with_lora("gpt_oss", 2, num_local_experts=2), 2).train().check()
    pair.engine.destroy()
    merged, expected = pair.model.merge_and_unload(), pair.plain.merge_and_unload()
    torch.testing.assert_close(language_loss(merged, 0), language_loss(expected, 0))


def check_2_load_and_waits():
    """A pass tells the monitor of its own pairs once, and reads from the device once a layer."""
    for recomputes in "never", "by the config", "reentrant":
        model, chosen, reports, reads = tiny(), [], [], []
        if recomputes == "reentrant":
            model.activation_checkpointing_enable({"use_reentrant": True})
        pair = Pair(model, 3, zerocast={"recompute": {"every_n_layers": 1}} if recomputes == "by the config" else {})
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, given, to=chosen: to.append(given[1].flatten()))
        report, tolist = experts_dispatch.call.report_expert_load, torch.Tensor.tolist
        with pytest.MonkeyPatch.context() as patch:
            record = functools.partial(lambda real, to, *given: to.append(given[1]) or real(*given), report, reports)
            patch.setattr(experts_dispatch.call, "report_expert_load", record)
            patch.setattr(torch.Tensor, "tolist", lambda its, to=reads, real=tolist: to.append(1) or real(its))
            pair.engine.backward(language_loss(model, pair.data.index))
        assert len(reads) == len(chosen) == (2 if recomputes == "never" else 4)
        assert [memoryview(its).cast("q").tolist() for its in reports] == [
            its.bincount(minlength=4).tolist() for its in chosen[:2]
        ]
        pair.engine.zero_grad()
        pair.finish()


def generate_unevenly(stage, **config):
    pair = Pair(tiny(), stage, **config).train(1)
    replica = pair.data.index
    for options in {}, {"synced_gpus": False, "num_beams": 2}:
        options |= {"max_new_tokens": 2 + 3 * replica, "use_cache": True}
        found, expected = (its.eval().generate(tokens_for(replica), **options) for its in (pair.model, pair.plain))
        assert torch.equal(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(language_loss(pair.model, replica), language_loss(pair.plain, replica))
    pair.model.train(), pair.plain.train()
    pair.finish()


def check_2_generation():
    generate_unevenly(2)
    generate_unevenly(3)


def check_2_copies_and_second_engines():
    pair = Pair(tiny(), 3).train(1)
    reference, expected = copy.deepcopy(pair.model), language_loss(pair.plain, pair.data.index).detach()
    pair.train(1)
    torch.testing.assert_close(language_loss(reference, pair.data.index).detach(), expected)
    with pytest.raises(RuntimeError, match="at a layer of another model"):
        language_loss(reference if pair.data.index else copy.deepcopy(reference), 0)
    experts = pair.model.model.layers[0].mlp.experts
    experts.forward = type(experts).forward.__get__(experts)  # as a library of kernels would
    config = twins.config_for(1, expert_parallel={"enabled": True, "autoep_size": 2})
    pair.engine = zerocast.initialize(model=pair.model, optimizer=pair.engine.optimizer, config=config)[0]
    pair.finish()


def bytes_of_a_step(degree):
    """On a model with 64 experts, and 6 tokens or so a rank."""
    model = tiny(num_local_experts=64)
    engine, totals = engine_for(model, 3, degree), []

    for step in range(4):
        engine.backward(language_loss(model, step + engine.mesh.data.index))
        engine.step()
        totals.append(sum(engine.figures()[kind]["bytes"] for kind in ("gathers", "reductions", "group_collectives")))
    engine.destroy()
    return (totals[-1] - totals[0]) / 3


def check_2_traffic():
    alone, split = bytes_of_a_step(1), bytes_of_a_step(zerocast.get_world_size())
    if zerocast.get_rank() == 0:
        print(f"bytes of a step: {alone:.0f} with ZeRO-3 alone, and {split:.0f} with split experts")
    assert 0 < split <= alone / 5


def check_2_bad_input():
    def refused(message, model=None, **keys):
        model = model or tiny()
        with pytest.raises((ValueError, zerocast.ZerocastError), match=message):
            engine_for(model, 2, keys=keys)
        assert not any(map(split_of, model.parameters()))

    refused(
        "is 2, which does not divide the 3 experts of model.layers.0.mlp.experts; on 2 ranks, use 1$",
        tiny(num_local_experts=3),
    )
    refused("is 2, but LlamaForCausalLM has no experts, so only 1 works", tiny("llama"))
    refused("is 2, but Qwen3ForCausalLM has no experts, so only 1 works", tiny("qwen3"))
    refused(r"Directed has no base_model_ep_plan .* layers\.0\.experts .* moe_layer_pattern", Directed())
    refused("no module of MixtralForCausalLM matches moe_layer_pattern 'blocks'", moe_layer_pattern="blocks")
    refused("moe_layer_pattern is no regular expression", moe_layer_pattern="(")
    refused(
        "cannot split layers.0.experts, a ModuleList", Directed(lambda: nn.ModuleList([nn.Linear(2, 2)])), **BY_PATTERN
    )
    refused("layers.0.experts.gain seems to have a row for each of the 16", Directed(lambda: Stacked(16)), **BY_PATTERN)
    refused("expert_tensor_parallel_size", expert_tensor_parallel_size=2)
    refused("expert_pattern needs moe_layer_pattern", expert_pattern="mixture")
    refused("load_balance_coeff", load_balance_coeff=0.01)
    refused("top_k is 1, but the model has 2", top_k=1)
    refused("route_scale is 2.5, but the model's config does not confirm", route_scale=2.5)
    engine = engine_for(tiny(), 2, keys={"top_k": 2, "preset_model": "mixtral", "route_scale": 1.0})
    rank, tokens, chosen = zerocast.get_rank(), torch.ones(1, 16), torch.tensor([[0, 3]])
    with pytest.raises(
        RuntimeError, match=f"rank {rank} is at model.layers.{rank}.* rank {1 - rank} at model.layers.{1 - rank}"
    ):
        engine.module.model.layers[rank].mlp.experts(tokens, chosen, torch.ones(1, 2))
    with pytest.raises(TypeError, match="must be called with the tokens, the numbers of each one's experts"):
        engine.module.model.layers[0].mlp.experts(tokens, torch.ones(1, 2), chosen)
    engine.destroy()


def check_2_pattern():
    Pair(Directed(), 3, directed_loss, keys=BY_PATTERN).finish()


def check_2_late_adapters():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    engine_for(model := tiny(), 2).destroy()
    model = get_peft_model(model, config)
    with pytest.raises(RuntimeError, match="experts got an adapter after its experts were split"):
        language_loss(model, 0)
    engine = engine_for(model, 2)
    assert all(split_of(its) for name, its in model.named_parameters() if "lora" in name)
    engine.backward(language_loss(model, zerocast.get_rank()))
    engine.destroy()
    model.add_adapter("other", config)
    model.set_adapter("other")
    with pytest.raises(RuntimeError, match="the adapter 'other' of down_proj came after the experts were split"):
        language_loss(model, 0)


def check_4_two_groups(stage):
    Pair(tiny(), stage).finish()
    Pair(Directed(common_experts, True), stage, directed_loss).finish()


def check_4_generation():
    generate_unevenly(2)
    generate_unevenly(3)
    generate_unevenly(3, degree=4, tensor_parallel={"autotp_size": 2})


class OutputNorm(nn.RMSNorm):
    def forward(self, rows, experts):
        return super().forward(rows)


def check_4_a_norm_that_all_experts_share():
    """Each tensor rank has only a part of its gradient."""
    for layer in (model := tiny()).model.layers:
        layer.mlp.experts.has_post_expert_norm, layer.mlp.experts._apply_post_expert_norm = True, OutputNorm(16)
    Pair(model, 2, degree=4, tensor_parallel={"autotp_size": 2}).finish()


def check_4_with_tensor_ranks():
    for stage, degree, tensor in (0, 2, 2), (3, 4, 2), (2, 2, 4):
        model = tiny(output_router_logits=True, router_aux_loss_coef=0.5, num_key_value_heads=4)
        keys = {"validate_folding_routing": stage == 0}
        pair = Pair(model, stage, degree=degree, keys=keys, tensor_parallel={"autotp_size": tensor}).train().check()
        if stage == 0:
            with pytest.raises(RuntimeError, match="of a tensor group have chosen different experts"):
                chosen = torch.tensor([[0, 1 + zerocast.get_rank() % 2]])
                model.model.layers[0].mlp.experts(torch.ones(1, 16), chosen, torch.ones(1, 2))
        pair.engine.destroy()
    Pair(with_lora("gpt_oss", 2), 3, degree=4, tensor_parallel={"autotp_size": 2}).finish()


class Mixture(nn.Module):
    """A layer for a pipeline. With `is_skewed` the first rank of a group gets all tokens."""

    def __init__(self, is_skewed):
        super().__init__()
        self.mlp, self.is_skewed = tiny().model.layers[is_skewed].mlp, is_skewed

    def forward(self, tokens):
        _, weights, chosen = self.mlp.gate(tokens)
        return tokens + self.mlp.experts(tokens, chosen % 2 if self.is_skewed else chosen, weights)


def check_4_pipelines():
    def batch(number):
        return tuple(torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(number)))

    for schedule, stage, interval, dense in ("zero-bubble", 1, 0, 0), ("gpipe", 2, 1, 2), ("1f1b", 3, 1, 0):
        layers = [Mixture(index % 2) for index in range(4)]
        layers[:dense] = [nn.Linear(16, 16) for _ in range(dense)]  # so that one stage has no experts
        plain, loss, reports = nn.Sequential(*copy.deepcopy(layers)), nn.functional.mse_loss, []
        model = zerocast.PipelineModule(
            layers, num_stages=2, loss_fn=loss, partition_method="uniform", activation_checkpoint_interval=interval
        )
        batching = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
        engine = engine_for(model, stage, pipeline={"schedule": schedule}, **batching)
        optimizer = twins.sgd(plain.parameters())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(experts_dispatch.call, "report_expert_load", lambda *_, to=reports: to.append(1))
            for first in 0, 4, 8:
                found = engine.train_batch(batch(first + engine.mesh.data.index + its) for its in (0, 2))
                expected = sum(loss(plain(x), y) for x, y in map(batch, range(first, first + 4))) / 4
                torch.testing.assert_close(found, expected.detach())
                expected.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert len(reports) == (0 if dense and engine.mesh.pipeline.index == 0 else 3 * 2 * 2)
        engine.destroy()


def check_2_sixteen_bits():
    """Experts that the caller chooses, since rounding would change a router's choice."""
    for config in {"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}:
        pair = Pair(Directed(common_experts, True).bfloat16().float(), 3, **config)

        def loss(model, number, engine=pair.engine):
            dtype = next(model.parameters()).dtype
            return directed_loss(
                lambda x, chosen: (engine if model is engine.module else model)(x.to(dtype), chosen), number
            )

        pair.loss = loss
        pair.train(3).check(within=0.05).engine.destroy()


def check_4_compiled():
    pair = Pair(tiny(), 3)
    pair.engine.compile(backend="aot_eager")
    pair.finish()


check_4_traffic = check_2_traffic


def print_digest(stage):
    """Of a reproducible run, whose global batch has 4 micro-batches."""
    ranks, model = zerocast.get_world_size(), tiny("gpt_oss")
    engine = engine_for(model, stage, gradient_accumulation_steps=4 // ranks, zerocast={"reproducible": True})
    for first in range(0, 12, ranks):
        engine.backward(language_loss(model, first + zerocast.get_rank()))
        engine.step()
    values = twins.vector(map(whole, model.parameters()))
    engine.destroy()
    if zerocast.get_rank() == 0:
        print("digest", hashlib.sha256(values.numpy().tobytes()).hexdigest())


def check_2_bits():
    print_digest(1)


def check_4_bits():
    print_digest(3)


CHECKS = twins.checks_in(globals())

if __name__ == "__main__":
    twins.run(CHECKS)
