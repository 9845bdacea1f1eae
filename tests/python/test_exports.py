"""An export loads whole, or is refused. ranks/exported.py saves the checkpoints, at stages 0 to 3 in turn."""

import json

import peft
import pytest
import torch
import transformers
from exported import ADAPTERS, BASES, MODELS, OTHERS, Normed, llama, lora, output_of, resized, two_adapters
from safetensors.torch import load_file
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO
from zerocast import ZerocastError
from zerocast.exports import export_files
from zerocast.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

EVERY = MODELS | ADAPTERS | OTHERS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    llama().save_pretrained(folder / "base")
    run(*TWO, RANKS / "exported.py", folder, env=ENVIRONMENT)
    with torch.compiler.set_stance("force_eager"):
        yield folder


def export(checkpoint, destination, *flags):
    run(COMMAND, "checkpoint", "export", checkpoint, destination, *flags)
    return destination


def refusal(checkpoint, destination, *flags):
    text = run(COMMAND, "checkpoint", "export", checkpoint, destination, *flags, status=2).stderr
    assert not destination.exists()
    return text


def check_is_as_trained(model, folder):
    torch.testing.assert_close(output_of(model), torch.load(folder / "output.pt"))


def whole_model(folder, kind=None):
    kind = kind or json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def names_of(module):
    return {name: name for name, _ in module.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_the_trained_model(saved, tmp_path, name):
    check_is_as_trained(whole_model(export(saved / name / "whole", tmp_path)), saved / name)


@pytest.mark.parametrize(
    ("name", "tag"),
    [(name, "whole") for name in ADAPTERS] + [(name, "trainable") for name in ADAPTERS if name != "two adapters"],
)
def test_peft_loads_the_trained_adapter(saved, tmp_path, name, tag):
    export(saved / name / tag, tmp_path)
    assert {path.name for path in tmp_path.glob("*.*")} == {"adapter_config.json", "adapter_model.safetensors"}
    base = BASES.get(name, llama)()
    untrained = output_of(base)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    check_is_as_trained(model, saved / name)
    assert not torch.equal(output_of(model), untrained)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", ["lora", "named", "dora", "modules to save", "embeddings", "bias", "two adapters"])
def test_an_adapters_files_are_those_that_peft_writes(saved, tmp_path, name):
    ours = export(saved / name / "whole", tmp_path / "ours")
    model = ADAPTERS[name]()
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(saved / name, "whole"))
    model.save_pretrained(tmp_path / "theirs")
    theirs = tmp_path / "theirs" / ("mine" if name == "named" else "")
    for part in ("", "other") if name == "two adapters" else ("",):
        torch.testing.assert_close(*(load_file(x / part / "adapter_model.safetensors") for x in (ours, theirs)))
        configs = [peft.PeftConfig.from_pretrained(str(x / part)) for x in (ours, theirs)]
        assert configs[0] == configs[1]


def test_an_adapter_brings_a_resized_vocabulary_along(saved, tmp_path):
    assert "embed_tokens.weight is frozen" in refusal(saved / "resized" / "trainable", tmp_path / "out")
    model = peft.PeftModel.from_pretrained(resized(saved), export(saved / "resized" / "whole", tmp_path))
    check_is_as_trained(model, saved / "resized")


def test_a_module_that_only_has_a_config_gets_none(saved, tmp_path):
    (path,) = export(saved / "own module" / "whole", tmp_path).iterdir()
    (model := Normed()).load_state_dict(load_file(path))
    check_is_as_trained(model, saved / "own module")


def test_the_settings_for_generation_come_along(saved, tmp_path):
    assert whole_model(export(saved / "generating" / "whole", tmp_path)).generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize(
    ("checkpoint", "cause", "cure"),
    [
        ("partly frozen/trainable", "embed_tokens.weight is frozen", "without exclude_frozen_parameters"),
        ("two adapters/trainable", "up_proj.lora_A.weight is frozen", "without exclude_frozen_parameters"),
        ("own head/whole", "head.bias is outside the LlamaForCausalLM", "export to a file"),
        ("lora and own head/whole", "head.bias", "save_pretrained"),
        ("lora on a part/whole", "q_proj has an adapter", "save_pretrained"),
        ("prompt encoder/whole", "the adapter default, a PromptEncoderConfig", "save_pretrained"),
        ("lora/earlier", "belongs to an adapter", "save it again"),
        ("injected/earlier", "belongs to an adapter", "save it again"),
        ("prompt/earlier", "belongs to an adapter", "save it again"),
        ("wrapped/earlier", "model.model.embed_tokens.weight may belong to a wrapper", "save it again"),
        ("own module/earlier", "table.weight may belong to a wrapper", "save it again"),
    ],
)
def test_a_folder_that_would_not_load_whole_is_refused(saved, tmp_path, checkpoint, cause, cure):
    text = refusal(saved / checkpoint, tmp_path / "out")
    assert cause in text and cure in text, text


@pytest.mark.parametrize("name", ["plain", "tied", "compiled", "compiled layer", "recomputed layer", "renamed head"])
def test_an_earlier_releases_bare_model_still_exports(saved, tmp_path, name):
    kind = "GPTNeoXForCausalLM" if name == "renamed head" else "LlamaForCausalLM"
    check_is_as_trained(whole_model(export(saved / name / "earlier", tmp_path), kind), saved / name)


@pytest.mark.parametrize("name", [*MODELS, "lora", "batch norm", "compiled lora", "recomputed lora", *OTHERS])
def test_the_state_dict_has_the_modules_own_names(saved, name):
    model = EVERY[name]()
    frozen = {
        key
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.nn.Parameter) and not value.requires_grad
    }
    for tag in ("whole", "earlier"):
        model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(saved / name, tag))
        check_is_as_trained(model, saved / name)
    for tag in ("whole", "trainable"):
        found = get_fp32_state_dict_from_zero_checkpoint(saved / name, tag, exclude_frozen_parameters=True)
        torch.testing.assert_close(found, {key: x for key, x in model.state_dict().items() if key not in frozen})


def test_a_partial_state_dict_must_be_asked_for(saved, tmp_path):
    with pytest.raises(ZerocastError, match=r"embed_tokens.weight is frozen.*exclude_frozen_parameters=True"):
        get_fp32_state_dict_from_zero_checkpoint(saved / "lora", "trainable")
    assert "must load whole" in refusal(saved / "plain" / "whole", tmp_path / "out", "--exclude-frozen-parameters")


def test_no_file_or_folder_misleads_from_pretrained(saved, tmp_path):
    for checkpoint in ("compiled/whole", "wrapped/whole", "wrapped/earlier", "lora/whole", "own head/whole"):
        assert "export to a folder" in refusal(saved / checkpoint, tmp_path / "model.safetensors")
    assert "export to a folder" in refusal(saved / "lora" / "whole", tmp_path / "adapter_model.safetensors")
    assert "lm_head.weight" in load_file(export(saved / "plain" / "whole", tmp_path / "model.safetensors"))
    adapter = export(saved / "lora" / "whole", tmp_path / "adapter")
    done = run(COMMAND, "checkpoint", "export", saved / "plain" / "whole", adapter, status=2)
    assert "has an adapter_config.json" in done.stderr


def test_a_tensor_outside_the_state_dict_stays_out(saved, tmp_path):
    assert "unlisted" in (saved / "unlisted" / "whole" / "manifest.json").read_text()
    check_is_as_trained(whole_model(export(saved / "unlisted" / "whole", tmp_path)), saved / "unlisted")


@pytest.mark.parametrize("make", [llama, two_adapters, ADAPTERS["prompt"], ADAPTERS["embeddings"]])
def test_describing_a_model_reads_no_value(make):
    model = make()
    files = export_files(model, names_of(model))
    assert "refusal" not in files["export.json"]
    assert export_files(model.to("meta"), names_of(model)) == files


def test_a_model_that_transformers_would_convert_as_it_loads_is_refused(monkeypatch):
    loading = pytest.importorskip("transformers.core_model_loading")
    steps = [loading.WeightConverter("q_proj.weight", "q_proj.weight", operations=[loading.Transpose()])]
    mapping = pytest.importorskip("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda _: steps)
    files = export_files(model := llama(), names_of(model))
    assert "q_proj.weight in the form in which" in files.pop("export.json")["refusal"] and not files


def test_a_fault_in_describing_a_model_costs_only_the_folder():
    model = lora()
    model.peft_config["default"].to_dict = lambda: 1 / 0
    note = export_files(model, names_of(model))["export.json"]
    assert "ZeroDivisionError" in note["refusal"] and note["tensors"] == names_of(model)
