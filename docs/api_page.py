"""Prints docs/python-api.md, from the package's docstrings. `./dev docs` runs it.

Whatever the page shows binds later releases. So a signature has only the parameters that are required, or that the
docstring names in backticks.
"""

from __future__ import annotations

import functools
import inspect
import re
from pathlib import Path
from typing import Any

import zerocast

DOCS = Path(__file__).parent
HEAD = """# The Python API

<!-- `./dev docs` writes this page from the docstrings. -->

These are the functions of `zerocast`, and the engine's main calls. [PyTorch](pytorch.md) explains how they behave
together, and [DeepSpeed's calls](deepspeed-api.md) lists the rest, such as schedulers and `utils`.

*Collective* means that all ranks must make the call, in the same order as their other collective calls. Many calls take
further arguments of DeepSpeed's, which are left out here; pass those after a `*` by name."""
SECTIONS = {
    "Starting and ending": "initialize init_distributed add_config_arguments replace_deepspeed spawn decay_groups "
    "Engine.destroy shutdown",
    "Training": "Engine Engine.forward Engine.backward Engine.step Engine.zero_grad Engine.scale Engine.no_sync "
    "Engine.is_gradient_accumulation_boundary Engine.deepspeed_io Engine.compile",
    "Watching a run": "Engine.get_lr Engine.get_global_grad_norm Engine.figures Engine.memory Engine.set_total_steps",
    "Recovery": "Engine.recover Engine.micro_batches RecoveryNeeded",
    "Saving and loading": "Engine.save_checkpoint Engine.wait_for_checkpoint Engine.load_checkpoint "
    "Engine.save_16bit_model Engine.iter_weights",
    "Memory": "zero.Init zero.GatheredParameters zero.unwrap_model_for_generation tile checkpointing.checkpoint "
    "Engine.offload_states Engine.reload_states Engine.empty_partition_cache",
    "Ranks": "get_rank get_world_size barrier sync_tensor all_gather",
    "Split models and pipelines": "tp_model_init global_tensor GatherReplacedLayerParams PipelineModule PipelineEngine "
    "PipelineEngine.train_batch PipelineEngine.eval_batch",
    "Errors": "ZerocastError DeepSpeedConfigError",
}


def _parameters(value: Any, doc: str) -> str:
    """Those after one that is left out are marked as keywords, since their places here are not the real ones."""
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", doc))))
    shown, has_gap, has_star = [], False, False
    for one in inspect.signature(value).parameters.values():
        if one.name == "self":
            continue
        if one.default is not one.empty and one.name not in named:
            has_gap = True
            continue
        if (has_gap or one.kind is one.KEYWORD_ONLY) and not has_star:
            shown.append("*")
        has_star = has_star or "*" in shown or one.kind is one.VAR_POSITIONAL
        shown.append(str(one.replace(annotation=one.empty)))
    return ", ".join(shown)


def _link(mention: re.Match[str]) -> str:
    """From `docs/PAGE.md#ANCHOR`, under the title of that page or section."""
    page, anchor = mention[1], mention[2]
    titles = re.findall(r"^#+ (.*)", (DOCS / page).read_text(), re.MULTILINE)
    by_anchor = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"): title for title in titles}
    return f"[{by_anchor[anchor]}]({page}#{anchor})" if anchor else f"[{titles[0]}]({page})"


def _entry(path: str) -> str:
    value: Any = functools.reduce(getattr, path.split("."), zerocast)
    if not value.__doc__:
        raise ValueError(f"zerocast.{path} has no docstring")
    doc = re.sub(r"docs/([\w-]+\.md)(?:#([\w-]+))?", _link, inspect.cleandoc(value.__doc__))
    owner, _, name = path.rpartition(".")
    title = f"engine.{name}" if owner.endswith("Engine") else f"zerocast.{path}"
    if inspect.isclass(value) and issubclass(value, zerocast.Engine | Exception):  # scripts never construct these
        return f"### {title}\n\n{doc}"
    return f"### {title}\n\n`{name}({_parameters(value, doc)})`\n\n{doc}"


def page() -> str:
    parts = [HEAD]
    for title, paths in SECTIONS.items():
        parts += [f"## {title}", *map(_entry, paths.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
