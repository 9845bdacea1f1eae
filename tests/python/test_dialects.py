"""Trains with each key of the configs of ToRSh, TrustformeRS, LightRFT and Catalyst. A lossless one must not change
the losses."""

import functools
import json
import re

import pytest
from support import ROOT, flatten, losses, sets, small_gpt2, train

OSS = {"optimizer": "AdamW", "partition_optimizer": True, "broadcast_buffers": False}
FSDP = {"auto_wrap_policy": "SizeBased", "min_num_params": 9000, "wrapper_cls": "Block", "flatten_parameters": False}
SCALER = {"enabled": True, "init_scale": 256.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 1}
RECOMPUTE = {"strategy": "Uniform", "checkpoint_ratio": 0.5, "checkpoint_every_n_layers": 2, "offload_to_cpu": True}
PIPELINE = {"stages": 2, "micro_batch_size": 1, "checkpoint_activation": True, "distributed_backend": "nccl"}
OFFLOADING = ("cpu_offloading", "parameter_offloading", "optimizer_offloading")
BUCKETS = {"allgather_bucket_size": 2000, "reduce_bucket_size": 2000, "overlap_comm": True, "sub_group_size": 4000}
LIMITS = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")
DISK = {"device": "nvme", "nvme_path": ".", "pin_memory": True, "buffer_count": 4}
FP16 = {"loss_scale": 0, "loss_scale_window": 2, "hysteresis": 1, "min_loss_scale": 2, "initial_scale_power": 8}
LIGHT_RFT = {
    "steps_per_print": 100,
    "gradient_clipping": 1.0,
    "prescale_gradients": False,
    "wall_clock_breakdown": False,
}

LOSSLESS = {
    "fsdp": {"fsdp": FSDP | {"bucket_cap_mb": 0.01, "reshard_after_forward": False}},
    "fsdp on the cpu": {
        "fsdp": {"auto_wrap_policy": "TransformerBased", "move_params_to_cpu": True, "move_grads_to_cpu": True}
    },
    "oss": {"oss": OSS | {"gradient_predivide_factor": 2.0, "gradient_postdivide_factor": 1.0}},
    "recomputation": {"activation_checkpointing": RECOMPUTE | {"use_gradient_checkpointing": True}},
    "a timed pipeline": {"pipeline_parallelism": PIPELINE | {"balance_mode": "Time", "schedule": "OneF1B"}},
    "a manual pipeline": {"pipeline_parallelism": {"stages": 2, "balance_mode": "Manual", "balance": [2, 4]}},
    "offloading": {
        "fsdp": {"auto_wrap_policy": "None"},
        "memory_optimization": dict.fromkeys((*OFFLOADING, "memory_defragmentation", "lazy_parameter_init"), True),
    },
    "ToRSh's stage 2": {
        "zero_optimization": {"stage": "Stage2", "contiguous_gradients": True, "offload_param": None}
        | BUCKETS
        | {"reduce_scatter": True, "allgather_partitions": True},
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": 2,
        "zero_force_ds_cpu_optimizer": True,
        "activation_checkpointing": {"partition_activations": True, "cpu_checkpointing": True, "number_checkpoints": 2}
        | dict.fromkeys(("contiguous_memory_optimization", "synchronize_checkpoint_boundary", "profile"), True),
    },
    "ToRSh's stage 3": {
        "zero_optimization": {"stage": "Stage3"}
        | {f"stage3_{limit}": 1000 for limit in LIMITS}
        | {"offload_optimizer": DISK | {"fast_init": True}, "offload_param": DISK | {"max_in_cpu": 1000}}
    },
    "TrustformeRS": {"stage": "Stage3", "bucket_size_mb": 1, "reduce_bucket_size": 2000, "overlap_comm": False}
    | {"pin_memory": False, "prefetch_depth": 1, "max_memory_usage_mb": 1},
    "Catalyst": {"train_batch_size": 4},
}
# These round, or leave gradients out.
LOSSY = {
    "fairscale's fp16": {"fsdp": {"mixed_precision": True, "buffer_dtype": "float32"}, "sharded_grad_scaler": SCALER},
    "fairscale's bf16": {"fsdp": {"compute_dtype": "bfloat16"}},
    "a narrow wire": {"oss": OSS | {"compress_gradients": True, "gradient_compression": "bf16"}},
    "top-k": {"oss": OSS, "memory_optimization": {"gradient_compression": True}},
    "TrustformeRS's top-k": {"stage": "Stage2", "gradient_compression": True},
    "ToRSh's fp16": {"zero_optimization": {"stage": "Stage1"}, "fp16": FP16 | {"enabled": True}},
    "LightRFT": LIGHT_RFT
    | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": None}}
    | {
        "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8, "offload_param": {"device": "none"}}
        | {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
        | dict.fromkeys(("zero_quantized_weights", "zero_quantized_gradients"), False)
        | dict.fromkeys(("sub_group_size", "reduce_bucket_size", *(f"stage3_{limit}" for limit in LIMITS)), "auto")
    },
}
SAME_RUN = sets(
    "train_batch_size=4",
    "gradient_clipping=1",
    "optimizer.params.lr=0.01",
    "optimizer.params.weight_decay=0",
    "zerocast.compress_warmup_steps=0",
)


@pytest.fixture(scope="module")
def losses_under(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialects")
    model, _ = small_gpt2(folder, vocabulary=256)

    @functools.cache
    def under(text):
        (folder / "config.json").write_text(text.replace('"."', json.dumps(str(folder))))
        return losses(
            train(folder, "--model", model, "--ranks=2", "--steps=4", "--config", folder / "config.json", *SAME_RUN)
        )

    return lambda config: under(json.dumps(config))


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_lossless_config_changes_no_loss(losses_under, name):
    assert losses_under(LOSSLESS[name]) == pytest.approx(losses_under({}), rel=1e-5)


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_config_acts_and_still_learns(losses_under, name):
    found, plain = losses_under(LOSSY[name]), losses_under({})
    assert found != plain
    assert plain[0] - found[-1] > 0.3 * (plain[0] - plain[-1]) > 0


def test_the_trainer_adds_no_clipping_to_the_fsdp_preset(tmp_path):
    model, _ = small_gpt2(tmp_path, vocabulary=256)
    silent, off, on = (
        losses(train(tmp_path, "--model", model, "--ranks=2", "--steps=4", "--config=fsdp", *sets(*asked)))
        for asked in ([], ["gradient_clipping=0"], ["gradient_clipping=1"])
    )
    assert silent == off != on


def test_no_key_of_the_dialects_is_left_out():
    tables = (ROOT / "docs" / "config.md").read_text().partition("## FairScale's keys")[2].partition("## Other")[0]
    keys = set(re.findall(r"^\| `([^`]+)`", tables, re.MULTILINE))
    assert len(keys) > 40
    assert not keys - {key for config in (LOSSLESS | LOSSY).values() for key in flatten(config)}
