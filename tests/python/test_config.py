"""Configs as people write them, read through `zerocast plan`."""

import json

import pytest
from support import COMMAND, ROOT, flatten, plan, run, sets

Z = "zero_optimization."
PLAIN = """{
  "train_batch_size": 16,
  "bf16": {"enabled": true},
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}
}
"""


@pytest.fixture
def config(tmp_path):
    def write(content):
        if isinstance(content, dict):
            content = json.dumps(content, indent=1)
        path = tmp_path / "c.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ["--config", path]

    return write


def resolved(*flags):
    return flatten(plan(*flags)["config"])


@pytest.mark.parametrize(
    "content",
    [
        *(("\ufeff" + PLAIN).encode(form) for form in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
        PLAIN.encode("utf-16-le"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(" ", "\u00a0"),
        ("// größe\n" + PLAIN).encode("cp1252"),
        PLAIN.replace("5000", "5e3").replace("16,", '"16",').replace("2,", "2.0,"),
        PLAIN.replace("5000", '"5e3"').replace("true", '"True"').replace("2,", '"Stage2",'),
        repr(json.loads(PLAIN) | {"fp16": None, "gradient_clipping": None, "prescale_gradients": False}),
        "# no braces\ntrain_batch_size: 16 /* c */\nbfloat16: {\nenabled: yes\n}\n"
        "zero_optimization: {stage: 2, reduce_bucket_size: 5000,},",
    ],
)
def test_ways_of_saving_and_typing_give_one_config(config, content):
    assert resolved(*config(content)) == resolved(*config(PLAIN))


def test_dotted_keys_count_but_for_trls_sizes_beside_their_section(config):
    sizes = {Z + "reduce_bucket_size": 4096, Z + "stage3_param_persistence_threshold": 640}
    trls = sizes | {Z + "stage3_prefetch_bucket_size": 3686.4}
    assert resolved(*config(json.loads(PLAIN) | trls)) == resolved(*config(PLAIN))
    assert sizes.items() <= resolved(*config(sizes)).items()
    assert resolved(*config(PLAIN), *sets(Z + "reduce_bucket_size=7"))[Z + "reduce_bucket_size"] == 7
    assert resolved(*config(json.loads(PLAIN) | {Z + "sub_group_size": 9}))[Z + "sub_group_size"] == 9


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (f"```json\n{PLAIN}```", "1:1: this is a Markdown fence"),
        ("[]", "1:1: a config is an object"),
        (PLAIN[:-3], "still lacks its }"),
        (PLAIN + "}", "6:1: there is more text"),
        ("{optimizer: {type: Adam}}", "runs to the end of its line"),
        (PLAIN.replace('"', "\u201c"), "2:3: this is a typographic quotation mark"),
        (PLAIN.replace("16,", "{{ batch }},"), "2:23: this is an unfilled template"),
        (PLAIN.replace("16,", "${BATCH},"), 'train_batch_size is "${BATCH},", an unfilled template'),
        (PLAIN.replace('"bf16"', '"train_batch_size"'), '3:3: the key "train_batch_size" is repeated'),
        ({"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}}, "repeated under another"),
        (PLAIN.encode("utf-16")[:-1], "cut short"),
        (b"{}\0\0\0\0\0\0", "NUL"),
        ("{a:" * 17, "deeper than 16 levels"),
        pytest.param(" " * (1 << 20) + "{}", "larger than 1.0 MiB", id="large"),
        pytest.param("a: [" + "1," * 9000 + "]", "more than 8192 values", id="long"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": True}, "must be a section"),
        ({"gradient_accumulation_steps": 1.5}, "is 1.5; it must be a whole number"),
        ({"optimizer": {"type": "OneBitAdam"}}, '"OneBitAdam"; it must be one of'),
        ({"optimizer": {"params": {"amsgrad": True}}}, "amsgrad is not supported"),
        ({"optimizer": {"params": {"betas": [0.9]}}}, "must have two"),
        ({"scheduler": {"type": "OneCycle"}}, "needs scheduler.params.cycle_min_lr"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme_path must name a folder"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "gpu"}}}, "one of none, cpu, nvme"),
        ({"zerocast": {"reproducible": True}, "data_types": {"grad_accum_dtype": "bf16"}}, "depend on the layout"),
        ({"oss": {}}, "oss.optimizer is missing"),
        ({"pipeline_parallelism": {"stages": 3}}, "must divide the 2 ranks"),
        ({"pipeline_parallelism": {"stages": 2, "balance_mode": "Manual"}}, "needs a list"),
        ({"activation_checkpointing": {"strategy": "Uniform", "checkpoint_ratio": 2}}, "from 0 to 1"),
        (
            {"train_batch_size": 30, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3},
            "30 is not train_micro_batch_size_per_gpu 4 x gradient_accumulation_steps 3 x 2 ranks",
        ),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, content, words):
    assert words in run(COMMAND, "plan", "--ranks=2", *config(content), status=2).stderr


def test_all_faults_come_at_once_with_their_places(config):
    content = PLAIN.replace("16,", "-1,").replace("true", '"maybe"').replace("2,", "5,")
    lines = run(COMMAND, "plan", *config(content), status=2).stderr.splitlines()
    assert [line.split("c.json:")[1] for line in lines] == [
        "2:23: train_batch_size is -1; it must be a whole number from 1 to 2147483647",
        '3:23: bf16.enabled is "maybe"; it must be true or false',
        "4:34: zero_optimization.stage is 5; it must be a whole number from 0 to 3",
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"zero_optimization": {"stgae": 3}}, "nearest key is zero_optimization.stage"),
        ({"zero_optimisation": {"stage": 3}}, "nearest key is zero_optimization"),
        ({"train_batch_size": 8, "overlap_comm": True}, "nearest key is zero_optimization.overlap_comm"),
        ({"\033[2J": 1}, "?[2J is unknown"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "gradient_clipping"),
        ({"optimizer": {"type": "Lion", "params": {"eps": 1}}}, "because optimizer.type is Lion"),
        ({"zero_optimization": {"stage": 2, "zero_hpz_partition_size": 8}}, "ignored below stage 3"),
        ({"fp16": {"enabled": True}, "zerocast": {"loss_scaler": {"init_scale": 8}}}, "loss_scaler.type is deepspeed"),
        ({"fp16": {"enabled": True, "hysteresis": 5}, "sharded_grad_scaler": {}}, "loss_scaler.type is fairscale"),
        ({"oss": {"optimizer": "SGD", "gradient_compression": "fp16"}}, "oss.compress_gradients is false"),
        ({"wandb": {"enabled": True}}, "wandb is without effect here"),
    ],
)
def test_a_key_that_does_nothing_gets_one_line(config, content, words):
    (line,) = run(COMMAND, "plan", *config(content)).stderr.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("given", "solved"),
    [
        ((48, 4, None), (48, 4, 6)),
        ((48, None, 3), (48, 8, 3)),
        ((None, 4, 3), (24, 4, 3)),
        ((48, None, None), (48, 24, 1)),
        ((None, 4, None), (8, 4, 1)),
        ((None, None, 3), (48, 8, 3)),
        (("auto", "auto", "auto"), (16, 8, 1)),
        ((48, "auto", "auto"), (48, 8, 3)),
        ((6, "auto", "auto"), (6, 3, 1)),
    ],
)
def test_the_batch_triple_is_solved(config, given, solved):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    values = resolved("--ranks=2", *config(dict(zip(keys, given, strict=True))))
    assert tuple(values[key] for key in keys) == solved


SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
AUTO_SIZES = dict.fromkeys(SIZES, "auto")
MEANINGS = {
    "auto under Transformers": (
        {
            "train_batch_size": "auto",
            "fp16": {"enabled": "auto"},
            "optimizer": {"type": "adamw", "params": {"lr": 0.5, "betas": "auto"}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
            "zero_optimization": {"stage": 3, **AUTO_SIZES},
            "zerocast": {"hidden_size": 4096},
        },
        {"fp16.enabled": False, "scheduler.params.warmup_max_lr": 0.5, "scheduler.params.total_num_steps": 77}
        | {Z + key: size for key, size in zip(SIZES, (16777216, 15099494, 40960), strict=True)},
    ),
    "old names": (
        {"zero_optimization": {"stage": 3, "cpu_offload": True, "stage3_gather_fp16_weights_on_model_save": True}},
        {Z + "offload_optimizer.device": "cpu", Z + "stage3_gather_16bit_weights_on_model_save": True},
    ),
    "the oldest form": (
        {"zero_optimization": True, "allgather_size": 8},
        {Z + "stage": 1, Z + "allgather_bucket_size": 8},
    ),
    "PyTorch's Adam": (
        {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}},
        {"optimizer.params.weight_decay": 0.01},
    ),
    "ToRSh's DeepSpeed form": (
        {
            "zero_optimization": {"stage": "Stage2", "reduce_scatter": True, "offload_optimizer": {"device": "none"}},
            "gradient_clipping": None,
            "fp16": {"enabled": True, "loss_scale": None},
            "zero_force_ds_cpu_optimizer": True,
            "activation_checkpointing": {"partition_activations": True},
        },
        {Z + "stage": 2, Z + "offload_optimizer.device": "none", Z + "overlap_comm": False, "fp16.loss_scale": 0}
        | {"zerocast.compress_gradients": False, "zerocast.recompute.strategy": "none"},
    ),
    "FSDP": (
        {
            "fsdp": {
                "auto_wrap_policy": "TransformerBased",
                "min_num_params": 7,
                "wrapper_cls": None,
                "mixed_precision": True,
            }
            | {
                "flatten_parameters": True,
                "compute_dtype": "bfloat16",
                "buffer_dtype": "float32",
                "bucket_cap_mb": 25.0,
            }
            | {"reshard_after_forward": False, "move_params_to_cpu": True, "move_grads_to_cpu": None},
            "oss": {
                "optimizer": "AdamW",
                "partition_optimizer": True,
                "broadcast_buffers": True,
                "compress_gradients": False,
            }
            | {"gradient_compression": None, "gradient_predivide_factor": 1.0, "gradient_postdivide_factor": 1.0},
            "sharded_grad_scaler": None,
        },
        {
            Z + "stage": 3,
            "bf16.enabled": True,
            Z + "reduce_bucket_size": 25 << 19,
            "optimizer.params.weight_decay": 0.01,
        }
        | {Z + "offload_param.device": "cpu", Z + "offload_optimizer.device": "cpu", "zerocast.unit_policy": "block"}
        | {"zerocast.unit_min_parameters": 7, "zerocast.reshard_after_forward": False},
    ),
    "FairScale's scaler": (
        {"fsdp": {"auto_wrap_policy": "None", "mixed_precision": True}, "sharded_grad_scaler": {"init_scale": 8.0}},
        {"fp16.enabled": True, "zerocast.unit_policy": "none", "zerocast.loss_scaler.type": "fairscale"}
        | {"zerocast.loss_scaler.init_scale": 8},
    ),
    "OSS alone": (
        {"fsdp": None, "oss": {"optimizer": "Adam", "compress_gradients": True, "gradient_compression": "topk"}},
        {Z + "stage": 1, "optimizer.params.adam_w_mode": False, "zerocast.compress_gradients": True},
    ),
    "FairScale's pipeline": (
        {
            "pipeline_parallelism": {"stages": 2, "micro_batch_size": 3, "balance_mode": "Time", "schedule": "OneF1B"}
            | {"checkpoint_activation": True, "distributed_backend": "nccl"},
            "activation_checkpointing": {
                "strategy": "Uniform",
                "checkpoint_ratio": 0.25,
                "checkpoint_every_n_layers": 4,
            }
            | {"use_gradient_checkpointing": True, "offload_to_cpu": True},
            "memory_optimization": dict.fromkeys(
                ("cpu_offloading", "memory_defragmentation", "lazy_parameter_init"), False
            ),
        },
        {Z + "stage": 0, "pipeline.stages": 2, "pipeline.schedule": "1f1b", "pipeline.partition": "time"}
        | {"train_batch_size": 6, "zerocast.recompute.strategy": "uniform", "zerocast.recompute.ratio": 0.25},
    ),
    "TrustformeRS": (
        {"stage": "Stage3", "bucket_size_mb": 2, "reduce_bucket_size": 5e8, "overlap_comm": True, "pin_memory": False}
        | {"gradient_compression": False, "prefetch_depth": 3, "max_memory_usage_mb": 64},
        {Z + "stage": 3, Z + "reduce_bucket_size": 1 << 19, Z + "stage3_max_live_parameters": 1 << 24}
        | {"zerocast.prefetch_depth": 3, Z + "offload_param.pin_memory": False},
    ),
    "LightRFT": (
        {
            "zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8, "sub_group_size": "auto", **AUTO_SIZES},
            "data_types": {"grad_accum_dtype": None},
        },
        {Z + "zero_hpz_partition_size": 4, Z + "reduce_bucket_size": 5e8, Z + "sub_group_size": 1e9},
    ),
    "Catalyst": ({"train_batch_size": 256}, {"train_micro_batch_size_per_gpu": 64, "optimizer.type": "AdamW"}),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_a_config_means_what_it_meant_and_reads_back_unchanged(config, name):
    content, expected = MEANINGS[name]
    whole = plan("--ranks=4", "--steps=77", *config(content))["config"]
    values = flatten(whole)
    assert {key: values[key] for key in expected} == expected
    assert plan("--ranks=4", *config(whole))["config"] == whole


@pytest.mark.parametrize("preset", ["fsdp", "fsdp-mixed"])
def test_fairscales_configs_clip_only_when_asked(config, preset):
    content = json.loads((ROOT / "conf" / "presets" / f"{preset}.json").read_text())
    assert resolved("--config", preset)["gradient_clipping"] == 0
    assert resolved("--config", preset, *sets("gradient_clipping=2"))["gradient_clipping"] == 2
    for written, limit in ((None, 0), (0.5, 0.5), ("auto", 1)):
        assert resolved(*config(content | {"gradient_clipping": written}))["gradient_clipping"] == limit


def test_an_override_wins_and_origins_are_shown(config):
    report = plan(*config(PLAIN), *sets(Z + "stage=1", Z + "stage=3", "bf16=null", 'tensorboard.job_name=a"b\\\x1b'))
    values, origins = flatten(report["config"]), report["origins"]
    assert (values[Z + "stage"], values["bf16.enabled"], values["tensorboard.job_name"]) == (3, False, 'a"b\\\x1b')
    assert [origins[key] for key in (Z + "stage", "optimizer.type", "fp16.enabled")] == [
        "override",
        "the host",
        "default",
    ]
    assert origins["train_batch_size"].endswith("c.json:2")


@pytest.mark.parametrize("path", sorted((ROOT / "conf" / "presets").iterdir()), ids=lambda path: path.stem)
def test_each_preset_works_by_name(path):
    assert "warning" not in run(COMMAND, "plan", "--ranks=2", "--config", path.stem).stderr
    assert (
        resolved("--ranks=2", "--config", path.stem) == resolved("--ranks=2", "--config", path) != resolved("--ranks=2")
    )
