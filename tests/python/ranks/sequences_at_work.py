"""Sequence parallelism under Trainer, Accelerate and torch.compile, and in a pipeline, which takes 4 ranks."""

import copy
import tempfile

import deepspeed
import pytest
import torch
import twins
import zerocast
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from sequences import RANKS, ROUTED, SIZES, Pair, batch_of, batches, loss_of, tiny, weights_of
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from twins import assert_near, config_for, sgd

SAMPLES = [{"input_ids": batch_of(3 + 5 * seed % 11, seed, rows=1)["input_ids"][0]} for seed in range(4 * RANKS)]


def collate(samples):
    """Padded to the longest, and without positions."""
    tokens = pad_sequence([its["input_ids"] for its in samples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


MICRO_BATCHES = [collate(SAMPLES[first : first + 2]) for first in range(0, len(SAMPLES), 2)]


def train_plainly(model, micro_batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for window in zip(micro_batches[::2], micro_batches[1::2], strict=True):
        (sum(loss_of(model, batch) for batch in window) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def on_all_ranks(**options):
    handler = DeepSpeedSequenceParallelConfig(**options)
    return ParallelismConfig(sp_backend="deepspeed", sp_size=RANKS, sp_handler=handler)


def check_trainer_on_padded_batches_with_evaluation():
    for disabled in (True, False):
        plain = tiny("mixtral", **ROUTED)
        model, start = zerocast.tile(copy.deepcopy(plain), 3), weights_of(plain)
        automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                deepspeed=config_for(3, **automatic),
                parallelism_config=on_all_ranks(sp_disable_in_eval=disabled),
                num_train_epochs=2,
                per_device_train_batch_size=2,
                per_device_eval_batch_size=2,
                gradient_accumulation_steps=2,
                train_sampling_strategy="sequential",
                optim="sgd",
                learning_rate=0.1,
                lr_scheduler_type="constant",
                max_grad_norm=0,
                eval_strategy="epoch",
                prediction_loss_only=True,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
            )
            trainer = Trainer(model, arguments, collate, SAMPLES, SAMPLES)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        assert_near(weights_of(model), train_plainly(plain, MICRO_BATCHES * 2), start)
        evaluated = [event["eval_loss"] for event in trainer.state.log_history if "eval_loss" in event]
        expected = torch.stack([loss_of(plain.eval(), batch) for batch in MICRO_BATCHES]).mean().item()
        assert evaluated[1] == pytest.approx(expected, rel=1e-4)
        trainer.accelerator.free_memory()
        unset_hf_deepspeed_config()


def check_accelerate_prepares_the_loader_with_the_model():
    """Its last batch becomes a slice for each member, and only the last of those may end a window early."""
    AcceleratorState._reset_state()
    plugin = DeepSpeedPlugin(config_for(2, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2))
    accelerator = Accelerator(deepspeed_plugin=plugin, parallelism_config=on_all_ranks(), gradient_accumulation_steps=2)
    plain, model = tiny(), tiny()
    start, loader = weights_of(plain), torch.utils.data.DataLoader(SAMPLES, 2, collate_fn=collate)
    engine, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for mine, whole in zip(loader, MICRO_BATCHES, strict=True):
        with accelerator.accumulate(engine):
            count = (whole["labels"][:, 1:] != -100).sum()
            accelerator.backward(engine(**mine, labels=mine["shift_labels"], num_items_in_batch=count).loss)
    assert_near(weights_of(model), train_plainly(plain, MICRO_BATCHES), start)
    accelerator.free_memory()


def check_compiled_layers():
    pair = Pair(tiny(), stage=3, prepare=lambda model: zerocast.tile(model, 3))
    pair.engine.compile(backend="eager")
    pair.train(batches()[1:4:2]).end()


class Stage(nn.Module):
    """A layer of Transformers, which is given the positions of its slice."""

    def __init__(self, layer, turns):
        super().__init__()
        self.layer, self.turns = layer, turns

    def forward(self, x):
        return self.layer(x, position_embeddings=self.turns)


def check_a_pipeline():
    plain, model, parts = tiny(), tiny(), RANKS // 2
    x, y = torch.randn(2, 2, 8, SIZES["hidden_size"])
    turns, index = plain.model.rotary_emb(x, torch.arange(8)[None]), zerocast.get_rank() % parts

    def mine(tensor):
        return tensor.chunk(parts, 1)[index].contiguous()

    def loss(output, target):
        return (output - target).square().sum() / y.numel()

    layers = [Stage(layer, [*map(mine, turns)]) for layer in model.model.layers]
    module = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=loss, partition_method="uniform")
    mpu = UlyssesSPAttentionHF.register_with_transformers(nn.ModuleList(layers), "sdpa", parts)
    engine = deepspeed.initialize(model=module, optimizer=sgd, config=config_for(1), mpu=mpu)[0]
    whole = nn.Sequential(*(Stage(layer, turns) for layer in plain.model.layers))
    optimizer = sgd(whole.parameters())
    for _ in range(3):
        (expected := loss(whole(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert float(engine.train_batch(iter([(mine(x), mine(y))]))) == pytest.approx(expected.item(), rel=1e-4)
    engine.destroy()


CHECKS = twins.checks_in(globals())

if __name__ == "__main__":
    twins.run(CHECKS)
