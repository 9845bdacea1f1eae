"""A tiny model for each architecture of Transformers that has a plan, made by shrinking its default config."""

import dataclasses
import importlib.util
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

VOCABULARY, LAYERS, MOST_ELEMENTS = 64, 4, 3_000_000
# By the whole name of a field; the first that matches wins.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_|projector_|moe_)?hidden_size|n_embd|d_model|embedding_size": 32,
    r"\w*(adapter_\w+|_(in|out)put)_dim": 32,
    r"indexer_kv_heads": 1,
    r"depth|num_blocks|patch_size": 2,
    r"\w*_channels?(?<!num_channels)(?<!in_channels)|position_embedding_size|ple_embed_dim|ngram_vocab_size_base": 32,
    r"\w*(intermediate|ffn|inner)\w*": 16,
    r"num_hidden_layers|n_layer|num_layers": LAYERS,
    r"\w*(key_value|kv)_heads": 2,
    r"\w*_heads|n_head": 4,
    r"(swa_)?qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"\w*head_dim|\w*lora_rank|hidden_size_per_layer_input|\w*state_size|mamba_d_state|\w*chunk_size": 8,
    r"num_experts_per_tok(en)?|\w*top_?k(_experts)?|moe_k": 2,
    r"(n|num|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"\w*n_groups?|topk_group|first_k_dense_replace|num_dense_layers|(n|num)_shared_experts": 1,
    r"num_kv_shared_layers": 2,
    r"\w*max_position_embeddings|n_positions|n_ctx": 64,
}
ALL_KV = {"num_key_value_heads": 4}
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
MLA = "num_attention_heads num_key_value_heads q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}


def rope(*sections, **others):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)} | others


# What the patterns get wrong.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": rope(1, 1, 2)}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": EXPERTS,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {f"swa_{name}": 4 for name in MLA.split()} | {"swa_head_dim": 8},
    "embedding_gemma2_text": {"num_global_key_value_heads": 2, "global_head_dim": 16},
    "ernie4_5_vl_moe_text": {"rope_parameters": rope(1, 1, 2), "moe_intermediate_size": [16, 8]},
    "esmc": ALL_KV,
    "gemma3n_text": {"intermediate_size": [64] * LAYERS},  # among 16 features, its threshold magnifies rounding
    # Its attention is unscaled, so at the default width of 512 it magnifies rounding ten thousand times.
    "gemma4_text": EXPERTS | {"enable_moe_block": True, "global_head_dim": 8},
    "gemma4_vision": {"pooling_kernel_size": 2},
    "glm4v_moe_text": {"head_dim": 16, "rope_parameters": rope(2, 1, 1, partial_rotary_factor=0.5)},
    "glm5_next_text": ALL_KV | {"index_kpool": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hy_v4_vl_text": {"qk_rope_head_dim": 8, "head_dim": 8, "rope_parameters": rope(2, 1, 1)},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"image_size": 8, "intermediate_size": 128},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "nemotron": {"num_key_value_heads": 2},
    "neomme": {"head_dim": 16},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 4},
    "weathernext2": {"mesh_splits": 0, "grid_latitudes": 3, "grid_longitudes": 4, "num_grid_to_mesh_edges": 12}
    | {"attention_bandwidth": 6},
    "zaya": {"num_experts_per_tok": 1},
}
for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"):
    SPECIAL[name] = {"head_dim": 8}
for name in ("t5_gemma_module", "t5gemma2_text", "t5gemma2_decoder"):
    SPECIAL[name] = {"dropout_rate": 0.0, "is_decoder": name.endswith("decoder")}
for name in [
    "cosmos3_edge",
    "glm4v",
    "glm_image",
    "glm_ocr",
    "hunyuan_vl",
    "paddleocr_vl",
    "qwen2_5_omni",
    "qwen2_5_vl",
    "qwen2_vl",
]:
    SPECIAL[f"{name}_text"] = {"head_dim": 8, "rope_parameters": rope(2, 1, 1)}

# For the models that take no tokens, or not only those: what they take, from a function that draws a tensor.
GRID = torch.tensor([[1, 4, 4]])
POSITIONS = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
INPUTS = {
    "deepseek_ocr2_encoder": lambda draw: {"inputs_embeds": draw(2, 8, 32), "num_patches": 4},
    "dots3_note_vision_encoder": lambda draw: {"pixel_values": draw(16, 12), "grid_thw": GRID},
    "ernie4_5_vl_moe_vision": lambda draw: {"hidden_states": draw(16, 12), "grid_thw": GRID},
    "gemma4_vision": lambda draw: {"pixel_values": draw(1, 16, 12), "pixel_position_ids": POSITIONS},
    "llama4_vision_model": lambda draw: {"pixel_values": draw(2, 3, 8, 8)},
    "muse_glimmer_assistant": lambda draw: {"noise_embeds": draw(2, 8, 32), "context_hidden_states": draw(2, 4, 128)},
    "muse_glimmer_vision": lambda draw: {"pixel_values": draw(16, 24), "grid_thw": GRID},
    "qwen3_omni_moe_talker_code_predictor": lambda draw: {"inputs_embeds": draw(2, 8, 32)},
    "qwen3_omni_moe_talker_text": lambda draw: {"inputs_embeds": draw(2, 8, 32)},
    "t5gemma2_decoder": lambda draw: {"inputs_embeds": draw(2, 8, 32), "encoder_hidden_states": draw(2, 4, 32)},
    "voxtral_realtime_text": lambda draw: {"inputs_embeds": draw(2, 8, 32), "t_cond": draw(2, 1, 32)},
    "weathernext2": lambda draw: _weather(tiny_config(transformers.WeatherNext2Config), draw),
}
CLASSES = {
    "ernie4_5_vl_moe_text": "Ernie4_5_VL_MoeTextModel",
    "ernie4_5_vl_moe_vision": "Ernie4_5_VL_MoeVisionTransformerPretrainedModel",
    "higgs_audio_v2": "HiggsAudioV2Model",
    "t5_gemma_module": "T5GemmaEncoder",
}


def architectures():
    """The configs that have a plan, by model type."""
    found = {}
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/configuration_*.py")):
        if re.search(r"base_model_[te]p_plan", file.read_text()):
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for config in vars(module).values():
                is_own = inspect.isclass(config) and config.__module__ == module.__name__
                if (
                    is_own
                    and issubclass(config, PreTrainedConfig)
                    and (config.base_model_tp_plan or config.base_model_ep_plan)
                ):
                    found[config.model_type or config.__name__] = config
    return found


def _shrunk(kind, name, value):
    if isinstance(value, PreTrainedConfig):
        return tiny_config(type(value))
    if name.endswith("token_id"):
        return 0 if name == "pad_token_id" else 1 if name in ("bos_token_id", "eos_token_id") else VOCABULARY - 1
    if "drop" in name or "jitter" in name:
        return 0.0 if isinstance(value, float) else value
    if isinstance(value, list | tuple) and len(value) == getattr(kind, "num_hidden_layers", None):
        kinds = list(dict.fromkeys(value))  # each kind of layer at least once
        return [_shrunk(kind, name, its) for its in (kinds * LAYERS)[:LAYERS]]
    if type(value) is int and value > 0:
        return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return value


def tiny_config(kind):
    default, options = kind(), {}
    for field in dataclasses.fields(kind):
        value = vars(default).get(field.name)
        if value is not None and (small := _shrunk(default, field.name, value)) is not value:
            options[field.name] = small
    if "qk_rope_head_dim" in options:
        options |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in options else {})
    return kind(**options | SPECIAL.get(kind.model_type, {}))


def _weather(config, draw):
    return {
        "grid_features": draw(2, config.num_grid_input_channels - 3, 3, 4),
        "global_features": draw(2, config.num_mesh_input_channels - 3),
        "noise": draw(2, 32),
        "attention_mask": torch.ones(2, 1, 6, 18, dtype=torch.bool),
    }


def _model_class(kind):
    """One with a head if there is one."""
    name = kind.__module__.replace(".configuration_", ".modeling_")
    if not importlib.util.find_spec(name):  # another architecture's code serves it
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    module = importlib.import_module(name)
    if kind.model_type in CLASSES:
        return getattr(module, CLASSES[kind.model_type])
    models = [
        its
        for its in vars(module).values()
        if inspect.isclass(its) and issubclass(its, PreTrainedModel) and its.config_class is kind
        if "PreTrained" not in its.__name__
    ]
    endings = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration")[: 3 * (kind.model_type not in INPUTS)]
    return next(its for ending in (*endings, "Model", "") for its in models if its.__name__.endswith(ending))


def tiny_model(kind):
    """No parameter is constant, so that a slice in the wrong place shows."""
    config, model_class = tiny_config(kind), _model_class(kind)
    with torch.device("meta"):
        shapes = {name: its.numel() for name, its in model_class(config).named_parameters()}
    assert sum(shapes.values()) < MOST_ELEMENTS, f"{max(shapes, key=shapes.get)} is too large"
    torch.manual_seed(0)
    model = model_class(config).float().train()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 3 and "experts" in name:  # some models leave them uninitialised
                parameter.zero_()
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def loss_of(model, kind, seed, call=None):
    """On the batch of that seed. `call` is the model's engine."""
    random = torch.Generator().manual_seed(seed)
    inputs = {"input_ids": torch.randint(2, VOCABULARY - 1, (2, 8), generator=random)}
    if kind.model_type in INPUTS:
        inputs = INPUTS[kind.model_type](lambda *shape: torch.randn(shape, generator=random))
    elif "labels" in inspect.signature(model.forward).parameters:
        return (call or model)(**inputs, labels=inputs["input_ids"]).loss
    states = (call or model)(**inputs)[0]
    return (states * torch.arange(states.shape[-1]).cos()).sin().mean()
