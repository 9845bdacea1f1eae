"""Sequence parallelism and tiles, each against plain PyTorch on whole sequences. It runs on 2 or 4 ranks."""

import contextlib
import copy
from unittest import mock

import deepspeed
import pytest
import torch
import twins
import zerocast
from accelerate import skip_first_batches
from deepspeed.runtime.sequence_parallel import ulysses_sp
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from deepspeed.sequence.layer import DistributedAttention
from deepspeed.utils import groups
from on_mesh import MODELS, SIZES, VOCABULARY, with_lora
from tiny_architectures import tiny_model
from torch import nn
from torch.nn import functional
from transformers import (
    CONFIG_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)
from twins import assert_near, config_for, sgd, vector
from zerocast.parallel import sequence_pieces

deepspeed.init_distributed()
RANK, RANKS = zerocast.get_rank(), zerocast.get_world_size()
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


def tiny(name="llama", kind=AutoModelForCausalLM, attention=None, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | {"use_cache": False} | changes)
    return kind.from_config(config, attn_implementation=attention).train()


def batch_of(length, seed=0, rows=2, **more):
    tokens = torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens.clone()} | more


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return batch_of(positions.shape[1], rows=len(rows), position_ids=positions)


def padded(*rows):
    """Padding keeps its labels, so that what it attends to counts too."""
    mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    return batch_of(mask.shape[1], rows=len(rows), attention_mask=mask)


def prompted():
    """Only the last rank has a label."""
    batch = batch_of(12)
    batch["labels"][:, :-2] = -100
    return batch


def batches():
    return [
        batch_of(12),
        batch_of(13, rows=1),
        batch_of(RANKS - 1 + (RANKS == 2)),
        packed([5, 1, 7], [13]),
        packed([4, 6], [4, 6]),
        padded("11111111111", "11111000000", "00001111111", "00111111000"),
        padded("1101101111", "1111111111"),
        prompted(),
    ]


def loss_of(model, batch):
    return model(**batch).loss


def weights_of(model):
    return vector(model.state_dict().values())


class Pair:
    """A model on sequence ranks, and its twin. `slices` registers it, as Accelerate does."""

    def __init__(self, model, slices=False, stage=0, size=RANKS, prepare=None, disable_in_eval=False, **config):
        self.model, self.plain, self.start, self.mpu = model, copy.deepcopy(model), weights_of(model), None
        if prepare:
            prepare(model)
        if slices:
            self.mpu = UlyssesSPAttentionHF.register_with_transformers(
                model, None, size, 2, None, True, disable_in_eval
            )
        else:
            config["sequence_parallel_size"] = size
        trained = [its for its in model.parameters() if its.requires_grad]
        config = config_for(stage, **config)
        self.engine = deepspeed.initialize(model=model, optimizer=sgd(trained), config=config, mpu=self.mpu)[0]
        self.optimizer, self.axis = sgd(self.plain.parameters()), self.engine.mesh.sequence

    def adapter(self, loader):
        return UlyssesSPDataLoaderAdapter(loader, self.axis.index, self.axis.process_group(), self.axis.size, "cpu")

    def slice_of(self, batch):
        return next(self.adapter([batch]))

    def loss_of_slices(self, batch):
        """As Trainer weights it."""
        mine = self.slice_of(batch)
        loss, count = self.engine(**mine, labels=mine["shift_labels"]).loss, (mine["shift_labels"] != -100).sum()
        share = torch.where(count > 0, loss, 0) * count / (batch["labels"][:, 1:] != -100).sum()
        return share + self.axis.all_reduce_(share.detach().clone()) - share.detach()

    def train(self, some=None, loss=loss_of):
        """All data ranks get the same batch."""
        for batch in some or batches():
            ours = self.loss_of_slices(batch) if self.mpu else loss(self.engine, batch)
            self.engine.backward(ours)
            self.engine.step()
            self.gathers = self.engine.figures()["gathers"]["count"]
            (expected := loss(self.plain, batch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            assert ours.item() == pytest.approx(expected.item(), rel=1e-4), batch
        assert_near(weights_of(self.model), weights_of(self.plain), self.start)
        return self

    def collectives(self):
        return self.engine.figures()["group_collectives"]["count"]

    def end(self):
        self.engine.destroy()


def in_both_ways(make, some=None, **options):
    for slices in (False, True):
        Pair(make(), slices, **options).train(some).end()


def recomputes(model):
    model.activation_checkpointing_enable()


def check_any_batch_matches(stage):
    Pair(tiny(), slices=stage % 2 == 1, stage=stage, prepare=recomputes if stage > 1 else None).train().end()


def check_terms_of_the_scripts_own_count_once():
    def loss(model, batch):
        plain = getattr(model, "module", model)
        penalty = sum(weights.square().sum() for weights in plain.parameters())
        of_the_decoder_alone = plain.model(batch["input_ids"]).last_hidden_state.sin().mean()
        return model(**batch).loss + 0.01 * penalty + of_the_decoder_alone

    for stage in (1, 3):
        Pair(tiny(), stage=stage).train(batches()[:2], loss).end()


def check_fewer_kv_heads_than_ranks():
    in_both_ways(lambda: tiny(num_key_value_heads=1), batches()[1:6:2])
    Pair(tiny(num_attention_heads=12, num_key_value_heads=3, hidden_size=48)).train(batches()[1:6:2]).end()


def check_sliding_windows():
    with mock.patch.object(sequence_pieces, "FEWEST_QUERIES", 4):
        Pair(tiny("mistral", sliding_window=3), slices=True).train().end()
    Pair(tiny("gemma3_text", sliding_window=4, layer_types=["sliding_attention", "full_attention"])).train().end()


def check_no_mask_covers_the_sequence():
    pair, attend = Pair(tiny("mistral", sliding_window=8)), functional.scaled_dot_product_attention
    spy = mock.patch.object(functional, "scaled_dot_product_attention", wraps=attend)
    with spy as calls, mock.patch.object(sequence_pieces, "FEWEST_QUERIES", 8), torch.no_grad():
        pair.engine(**packed([70, 30]))
    masks = [call.kwargs["attn_mask"] for call in calls.call_args_list]
    assert max(mask.numel() for mask in masks) == 8 * 15
    pair.end()


def check_eager_attention_with_sinks():
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
    Pair(tiny("gpt_oss", attention="eager", **sizes), slices=True, stage=3).train().end()


def check_positions_that_change_the_arithmetic():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    in_both_ways(lambda: tiny(rope_parameters=dict(rope), max_position_embeddings=8), batches()[:4])
    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 16, "no_rope_layers": [1, 0], "attention_chunk_size": 5}
    Pair(tiny("llama4_text", floor_scale=3, attn_scale=1.0, **sizes)).train(batches()[:2]).end()


def check_the_router_loss_is_that_of_the_whole_sequence():
    some = [*batches()[1:4], *batches()[5:]]
    Pair(tiny("mixtral", **ROUTED), slices=True, stage=2).train(some).end()
    Pair(tiny("qwen3_moe", **ROUTED), stage=3, prepare=recomputes).train(some).end()


class WithValues(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.values = tiny("mixtral", **ROUTED), nn.Linear(SIZES["hidden_size"], 1)
        self.prompt = nn.Parameter(torch.randn(1, 2, SIZES["hidden_size"]))

    def forward(self, input_ids, labels):
        embeds = torch.cat([self.prompt.expand(len(input_ids), -1, -1), self.inner.model.embed_tokens(input_ids)], 1)
        output = self.inner(inputs_embeds=embeds, output_hidden_states=True)
        values = self.values(output.hidden_states[-2]).square().mean()
        return output.logits[:, 2:].log_softmax(-1).gather(2, labels[..., None]).mean(), values + output.aux_loss


def check_whole_batches_allow_any_loss_and_head():
    def loss(model, batch):
        likelihood, rest = model(**batch)
        return rest - likelihood

    Pair(WithValues(), stage=3).train(batches()[:3], loss).end()
    classifier = tiny(kind=AutoModelForSequenceClassification, pad_token_id=0)
    Pair(classifier).train([batch_of(length) | {"labels": torch.tensor([0, 1])} for length in (9, 1)]).end()


def lfm2():
    return tiny("lfm2", layer_types=["conv", "full_attention"], initializer_range=0.2)


def t5():
    sizes = {"d_ff": 16, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0, "dropout_rate": 0.0}
    return tiny("t5", AutoModelForSeq2SeqLM, **sizes)


def recomputes_by_reentering(model):
    model.activation_checkpointing_enable({"use_reentrant": True})


def check_a_convolution_gets_the_joined_sequence():
    some = batches()[1:6:2]
    Pair(lfm2(), stage=3, prepare=recomputes_by_reentering).train(some).end()
    pair = Pair(lfm2(), slices=True).train(some[1:])
    mine, before = pair.slice_of(batch_of(13)), pair.collectives()
    pair.engine(**mine)
    assert pair.collectives() - before == 1 + 2  # attention keeps its exchange
    pair.end()


def check_attention_with_an_indexer_gets_the_joined_sequence():
    model, some = tiny_model(CONFIG_MAPPING["deepseek_v32"]), batches()[1:6:4]
    with pytest.warns(UserWarning, match="saves neither time nor memory there, since it has indexed_attention layers"):
        pair = Pair(copy.deepcopy(model), stage=3, prepare=lambda model: recomputes(zerocast.tile(model, 5)))
    pair.train(some).end()
    Pair(model, slices=True).train(some[1:]).end()


def check_joined_attention_leaves_the_rest_a_slice():
    """Doge's layers read the mask, which only a pass shows."""
    pair, shapes = Pair(tiny("doge"), stage=3), []
    with pytest.warns(UserWarning, match="compute with the attention mask themselves"):
        pair.train(batches()[5:6])
    layer, batch = pair.model.model.layers[1], batch_of(8)
    for part in (layer.input_layernorm, layer.self_attn.o_proj, layer.mlp, pair.model.lm_head):
        part.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[1]))
    pair.engine(**batch)
    assert shapes == [8 // RANKS, 8, 8 // RANKS, 8 // RANKS]
    ours, expected = (its(batch["input_ids"], output_hidden_states=True) for its in (pair.engine, pair.plain))
    assert_near(vector([ours.logits, *ours.hidden_states]), vector([expected.logits, *expected.hidden_states]))
    pair.end()


def check_an_encoder_and_a_decoder():
    """The encoder's states are as long as a slice of the decoder's. Each recomputation finds the pass that it is of."""

    def loss(model, lengths):
        return sum(model(batch_of(read)["input_ids"], labels=batch_of(said)["labels"]).loss for read, said in lengths)

    pair = Pair(t5(), stage=3, zerocast={"recompute": {"strategy": "uniform", "ratio": 1}})
    pair.train([[(4, 4 * RANKS), (7, 1), (5, 5)]], loss).engine.eval()
    own = batch_of(5 + RANK, seed=RANK)["input_ids"]
    assert pair.model.generate(own, max_new_tokens=2).equal(pair.plain.generate(own, max_new_tokens=2))
    pair.end()


def check_a_pooler_gets_the_joined_sequence():
    model = tiny("bert", AutoModelForSequenceClassification, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    Pair(model).train([batch_of(9) | {"labels": torch.tensor([0, 1])}]).end()


def check_lora():
    in_both_ways(lambda: with_lora(tiny()), batches()[1:6:2], stage=3, prepare=zerocast.tile)


def check_a_layer_makes_two_exchanges_each_way():
    pair = Pair(tiny(), slices=True)
    mine, before = pair.slice_of(batch_of(13)), pair.collectives()
    loss = pair.engine(**mine, labels=mine["shift_labels"]).loss
    assert pair.collectives() - before == 2 * SIZES["num_hidden_layers"]
    pair.engine.backward(loss)
    assert pair.collectives() - before == 4 * SIZES["num_hidden_layers"]
    pair.end()


def kept_for_backward(model, batch):
    """The bytes that autograd holds, without the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loss_of(model, batch)
    weights = {its.untyped_storage().data_ptr() for its in model.parameters()}
    assert loss.requires_grad
    return sum(size for address, size in storages.items() if address not in weights)


def check_a_rank_keeps_only_its_share_of_the_activations():
    pair, batch = Pair(tiny()), batch_of(256, rows=1)
    whole, split = kept_for_backward(pair.plain, batch), kept_for_backward(pair.model, batch)
    assert split <= 1.1 * whole / RANKS  # attention keeps its output, and the next projection what came back of it
    logits_and_mlps = 4 * 256 // RANKS * (VOCABULARY + 3 * SIZES["intermediate_size"] * SIZES["num_hidden_layers"])
    assert kept_for_backward(zerocast.tile(pair.model, 16), batch) <= split - logits_and_mlps
    pair.end()


def check_a_kernel_of_its_own_sees_whole_sequences():
    """As flash attention, which finds packed documents by the positions or the offsets."""
    calls, batch = [], packed([4, 7]) | {"cu_seq_lens_q": torch.tensor([0, 4, 11])}

    def kernel(module, query, key, value, mask, position_ids, cu_seq_lens_q, **_):
        calls.append((tuple(query.shape), position_ids.equal(batch["position_ids"]), cu_seq_lens_q.tolist()))
        return query.transpose(1, 2), None

    AttentionInterface.register("kernel", kernel)
    pair = Pair(tiny(attention="kernel"), slices=True)
    pair.loss_of_slices(batch)
    assert set(map(str, calls)) == {str(((1, SIZES["num_attention_heads"] // RANKS, 11, 4), True, [0, 4, 11]))}
    pair.end()


def check_the_configs_recomputation_and_autocast():
    in_both_ways(
        tiny, batches()[1:6:2], stage=3, prepare=tiles_of_3, zerocast={"recompute": {"strategy": "uniform", "ratio": 1}}
    )
    pair, batch = Pair(tiny(), prepare=tiles_of_3, torch_autocast={"enabled": True, "dtype": "bf16"}), packed([4, 7])
    pair.engine.backward(loss_of(pair.engine, batch))
    with torch.autocast("cpu", torch.bfloat16):
        expected = loss_of(pair.plain, batch)
    expected.backward()
    assert_near(*(vector(its.grad for its in model.parameters()) for model in (pair.model, pair.plain)), within=0.03)
    pair.end()


def check_registration_by_name():
    with twins.common_folder() as folder:
        tiny().config.save_pretrained(folder) if RANK == 0 else None
        zerocast.barrier()
        mpu = UlyssesSPAttentionHF.register_with_transformers(folder, "sdpa", RANKS, 2, 12, False)
    assert groups._get_sequence_parallel_world_size() == RANKS
    model, tokens = tiny(), batch_of(12)["input_ids"]
    expected = model(tokens).logits.chunk(RANKS, 1)[RANK]
    engine = deepspeed.initialize(model=model, config=config_for(0), mpu=mpu)[0]
    assert_near(engine(tokens.chunk(RANKS, 1)[RANK]).logits, expected)
    engine.destroy()


def check_evaluation_and_generation():
    batch, own = batch_of(11), batch_of(9 + RANK, seed=RANK)
    for slices, disabled in ((True, True), (True, False), (False, False)):
        pair = Pair(tiny(), slices, stage=3, disable_in_eval=disabled)
        pair.engine.eval()
        expected, greedy = pair.plain(**batch).logits, {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
        assert pair.model.generate(own["input_ids"], **greedy).equal(pair.plain.generate(own["input_ids"], **greedy))
        if not slices:
            assert_near(pair.engine(batch["input_ids"]).logits, expected)
            pair.end()
            continue
        with torch.no_grad():
            # Trainer gives each rank its own whole batch.
            assert_near(loss_of(pair.engine, own), loss_of(pair.plain, own))
            mine, expected = pair.slice_of(batch), expected.tensor_split(RANKS, 1)[RANK]
            assert_near(pair.engine(**mine).logits, expected)
            assert_near(copy.deepcopy(pair.plain)(**mine).logits, expected)  # a teacher that nobody has registered
            by_hand = pair.engine(mine["input_ids"].clone()).logits
            assert_near(by_hand, pair.plain(mine["input_ids"].clone()).logits if disabled else expected)
        pair.end()


def check_the_adapter_serves_each_members_batches_in_turn():
    pair = Pair(tiny(), slices=True)
    assert groups._get_sequence_parallel_group() is pair.mpu.get_sequence_parallel_group()
    assert (groups._get_sequence_parallel_rank(), groups._get_sequence_parallel_world_size()) == (RANK, RANKS)

    def loader(rank, turns):
        return [batch_of(5 + rank + turn, seed=rank, name=(rank, turn), offsets=torch.arange(3)) for turn in turns]

    adapter = pair.adapter(torch.utils.data.DataLoader(loader(RANK, range(2)), None, collate_fn=dict))
    expected = [loader(rank, [turn])[0] for turn in range(2) for rank in range(RANKS)]
    assert len(adapter) == len(expected)
    for mine, whole in zip([*adapter, *adapter], expected * 2, strict=True):
        assert mine.keys() == {"input_ids", "shift_labels", "name", "offsets"}
        assert (mine["name"], len(mine["offsets"])) == (whole["name"], 3)
        assert mine["input_ids"].equal(whole["input_ids"].tensor_split(RANKS, 1)[RANK])
        targets = functional.pad(whole["labels"][:, 1:], (0, 1), value=-100)
        assert mine["shift_labels"].equal(targets.tensor_split(RANKS, 1)[RANK])
    resumable = pair.adapter(torch.utils.data.DataLoader(loader(RANK, range(2)), collate_fn=lambda some: some[0]))
    from accelerate import skip_first_batches as skip  # as it is once there is an adapter

    rest = skip(resumable, RANKS + 1)
    assert ([mine["name"] for mine in rest], len(rest)) == ([its["name"] for its in expected[RANKS + 1 :]], RANKS - 1)
    with pytest.raises(AttributeError, match="skip_first_batches"):
        skip_first_batches(resumable, 1)
    uneven = [mine["name"] for mine in pair.adapter(loader(RANK, range(1 + (RANK == 1))))]
    assert uneven == [*((rank, 0) for rank in range(RANKS)), (1, 1)]
    with pytest.raises(ValueError, match="gave a list" if RANK == 0 else "batch of rank 0 cannot be cut"):
        next(pair.adapter([[1, 2]]))
    pair.end()


class OwnAttention(nn.Module):
    """The sequence comes first, as in Megatron."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inputs, self.outputs, self.attention = nn.Linear(8, 6 * 4), nn.Linear(16, 8), None

    @staticmethod
    def attend(query, key, value):
        heads = (its.permute(1, 2, 0, 3) for its in (query, key, value))
        context = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return context.permute(2, 0, 1, 3).flatten(2)

    def forward(self, x):
        tensors = self.inputs(x).unflatten(2, (6, 4)).split([4, 1, 1], 2)
        return (
            self.outputs(self.attention(*tensors, 1) if self.attention else self.attend(*tensors)).square().sum() / 99
        )


def check_a_model_that_splits_itself():
    group = torch.distributed.new_group()
    for length, validates in ((8, False), (9, True)):

        def prepare(model, validates=validates):
            model.attention = DistributedAttention(model.attend, group, validate_shards=validates)

        def loss(model, x):
            if not model.attention:
                return model(x)
            mine = model(x.tensor_split(RANKS)[RANK])
            return mine + zerocast.sync_tensor(mine, "sum") - mine.detach()

        Pair(OwnAttention(), stage=3, prepare=prepare).train([torch.randn(length, 3, 8)], loss).end()


def check_layers_outside_any_model():
    """As in a pipeline."""
    whole, x = tiny(), torch.randn(2, 8, SIZES["hidden_size"])
    layer, turns = whole.model.layers[0], whole.model.rotary_emb(x, torch.arange(8)[None])
    expected = layer(x, position_embeddings=turns).chunk(RANKS, 1)[RANK]
    UlyssesSPAttentionHF.register_with_transformers(layer, "sdpa", RANKS, 2)
    assert_near(
        layer(x.chunk(RANKS, 1)[RANK], position_embeddings=[its.chunk(RANKS, 1)[RANK] for its in turns]), expected
    )


def check_a_second_engine_without_the_axis():
    pair = Pair(tiny(), slices=True).train(batches()[:1])
    pair.end()
    engine, own = deepspeed.initialize(model=pair.model, config=config_for(0))[0], batch_of(7 + RANK, seed=RANK)
    assert_near(loss_of(engine, own), loss_of(pair.plain, own))
    assert groups._get_sequence_parallel_world_size() == 1
    engine.destroy()


def check_bad_input_is_named():
    def refused(message, kind=ValueError):
        return pytest.raises(kind, match=message)

    register = UlyssesSPAttentionHF.register_with_transformers
    with refused(f"size 3 does not divide {RANKS} ranks; use 2"):
        register(tiny(), "sdpa", 3, 1)
    for slices in (False, True):
        with refused(
            f"size {RANKS} does not divide the 3 attention heads of llama; use {'1 or 3' if RANKS == 2 else 3}"
        ):
            Pair(tiny(num_attention_heads=3, num_key_value_heads=3, hidden_size=24), slices)
    with refused("has two sequences, of which the adapter would cut one"):
        register(t5(), None, RANKS, 1)
    with refused("no layer of it has a norm or an MLP that could take a slice"):
        Pair(tiny("squeezebert", AutoModelForMaskedLM, embedding_size=SIZES["hidden_size"]))
    with refused("recurrent"):
        register(tiny("mamba"), None, RANKS, 1)
    with refused("'flash_attention_2', but the model was loaded with attn_implementation='sdpa'"):
        register(tiny(), "flash_attention_2", RANKS, 1)
    with refused("pass what register_with_transformers returned to initialize as mpu"):
        register(model := tiny(), "sdpa", RANKS, 1)
        deepspeed.initialize(model=model, config=config_for(0))
    with refused("nothing splits the sequences of this Linear"):
        Pair(nn.Linear(2, 2))
    pair = Pair(tiny(), slices=True)
    with refused("labels cannot be shifted within a slice"):
        pair.engine(**batch_of(4))
    with refused("ranks 0 and 1 of one sequence group must have slices of one batch, but they have 1 and 2 rows"):
        pair.engine(batch_of(4, rows=1 + RANK)["input_ids"])
    pair.end()
    pair = Pair(tiny())
    with refused("ranks 0 and 1 are of one sequence group, but were given different batches", RuntimeError):
        pair.engine(**batch_of(8, seed=RANK))
    with refused("drop the loader's adapter"):
        pair.engine(**pair.slice_of(batch_of(8)))
    pair.end()


def tiles_of_3(model):
    zerocast.tile(model, 3)


@contextlib.contextmanager
def counting_gradients():
    with mock.patch.object(
        zerocast.state.Slot, "hand_in", autospec=True, side_effect=zerocast.state.Slot.hand_in
    ) as calls:
        yield calls


def check_tiles_cost_no_gather_and_no_gradient_more(stage):
    counts = []
    for prepare in (None, tiles_of_3):
        # A prefetch might or might not have begun by the time that the gathers are counted.
        pair = Pair(tiny("qwen3"), stage=stage, size=1, prepare=prepare, zero={"stage3_prefetch_bucket_size": 0})
        with counting_gradients() as calls:
            pair.train([batch_of(7), prompted()])
        counts.append((calls.call_count, pair.gathers))
        pair.end()
    assert counts[0] == counts[1], counts
    assert (counts[0][1] > 0) == (stage == 3)


def check_tiles_on_sequence_ranks():
    def prepare(model):
        recomputes(zerocast.tile(model, 5))

    in_both_ways(lambda: tiny("mixtral", **ROUTED), batches()[5:], stage=3, prepare=prepare)
    pair = Pair(tiny("gemma2", attention="eager", final_logit_softcapping=0.5))
    zerocast.tile(pair.model, 3)  # after the split
    pair.train(batches()[1:4:2]).end()


def check_deepspeeds_calls_for_tiles():
    def tiled(model, x, y):
        hidden = ulysses_sp.TiledMLP.apply(lambda mlp, part: mlp(part).tanh(), model[0], x, 3, [model[0].weight])
        shard, keys = {"x": hidden, "scale": hidden.sum(-1, keepdim=True)}, {"output_reduction": None}
        hidden = ulysses_sp.sequence_tiled_compute(
            lambda x, scale, by: model[1](x) * scale / by, 7, 4, shard, {"by": 2}, "x", [], **keys
        )
        return ulysses_sp.TiledFusedLogitsLoss.apply(head_loss, model[2], hidden, y, y > 0, 5, [], "sum")

    def head_loss(head, x, y, mask):
        return (functional.cross_entropy(head(x), y, reduction="none") * mask).sum() / 14

    class Three(nn.Sequential):
        is_tiled = False

        def forward(self, x, y):
            if self.is_tiled:
                return tiled(self, x, y)
            hidden = self[0](x).tanh()
            hidden = self[1](hidden) * hidden.sum(-1, keepdim=True) / 2
            return head_loss(self[2], hidden.flatten(0, 1), y.flatten(), y.flatten() > 0)

    torch.manual_seed(0)
    model, batch = Three(*(nn.Linear(4, 4) for _ in range(3))), (torch.randn(2, 7, 4), torch.randint(4, (2, 7)))
    pair = Pair(model, stage=3, size=1, prepare=lambda model: setattr(model, "is_tiled", True))
    pair.train([batch] * 2, lambda model, batch: 0.3 * model(*batch)).end()


def check_tiles_add_up_16_bit_gradients_in_fp32():
    """Each of 600 tiles gives a gradient of 1, and a sum in bf16 would stop at 256."""
    layer = nn.Linear(1, 1, dtype=torch.bfloat16)
    loss = ulysses_sp.TiledMLP.apply(nn.Linear.forward, layer, torch.ones(600, 1, dtype=torch.bfloat16), 600).sum()
    for passes in (1, 2):
        loss.backward(retain_graph=True)
        assert layer.weight.grad.item() == layer.bias.grad.item() == 600 * passes


def check_the_tiled_loss_leaves_out_only_the_logits_of_training():
    plain, batch = tiny("mixtral", **ROUTED), batch_of(7)
    model, expected = zerocast.tile(copy.deepcopy(plain), 3), plain(**batch, num_items_in_batch=5)
    output = copy.deepcopy(model)(**batch, num_items_in_batch=5)
    assert set(expected) - set(output) == {"logits"}
    assert_near(vector([output.loss, *output.router_logits]), vector([expected.loss, *expected.router_logits]))
    assert [its is None for its in model(**batch, return_dict=False)] == [False, False, True, False]
    assert_near(model(batch["input_ids"]).logits, expected.logits)
    assert_near(model.eval()(**batch).logits, expected.logits)
    with pytest.raises(ValueError, match="pass loss=False"):
        zerocast.tile(tiny(kind=AutoModelForSequenceClassification))
    with pytest.raises(ValueError, match="pass mlp=False"):
        zerocast.tile(nn.Linear(2, 2))


def with_other_axes():
    """For 4 ranks."""
    tensor, experts = {"tensor_parallel": {"autotp_size": 2}}, {"expert_parallel": {"enabled": True, "autoep_size": 4}}
    some = batches()[1:6:2]
    in_both_ways(lambda: tiny("qwen3", num_key_value_heads=2), some, size=2, stage=3, prepare=tiles_of_3, **tensor)
    in_both_ways(lambda: tiny("mixtral", **ROUTED), some, size=2, stage=2, prepare=tiles_of_3, **experts)
    for axis in (tensor, experts):
        Pair(tiny_model(CONFIG_MAPPING["deepseek_v32"]), stage=3, size=2, prepare=recomputes, **axis).train(some).end()
    Pair(tiny("qwen3_moe", **ROUTED), True, 3, 2, recomputes, **tensor, **experts).train(some).end()
    UlyssesSPAttentionHF.register_with_transformers(model := tiny(), None, 2, 1).get_sequence_parallel_group()
    with pytest.raises(ValueError, match="asked for before initialize"):
        deepspeed.initialize(model=model, config=config_for(0, sequence_parallel_size=2, **tensor))
    pair = Pair(tiny(num_attention_heads=2, num_key_value_heads=2), size=2, **tensor)
    with pytest.raises(ValueError, match="size 2 does not divide the 1 attention heads that this rank has; use 1"):
        pair.train(some)
    pair.end()
    for axis in (tensor, experts):  # the data ranks need different numbers of tiles
        pair = Pair(tiny("mixtral"), stage=3, size=1, prepare=tiles_of_3, **axis)
        data = pair.engine.mesh.data
        for step in range(3):
            each = [batch_of(2 + 4 * index + step, seed=index) for index in range(data.size)]
            pair.engine.backward(loss_of(pair.engine, each[data.index]))
            pair.engine.step()
            (sum(loss_of(pair.plain, batch) for batch in each) / data.size).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        assert_near(weights_of(pair.model), weights_of(pair.plain), pair.start)
        pair.end()


if __name__ == "__main__":
    twins.run(twins.checks_in(globals()) | ({"with_other_axes": (with_other_axes, [])} if RANKS == 4 else {}))
