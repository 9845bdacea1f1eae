"""The error for a name of DeepSpeed's that is not here."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn

# The first pattern that is found in a name, in any case, counts.
ADVICE = {
    r"inference|hybrid_?engine|replace_transformer|ops\.transformer": (
        "It has no inference or transformer kernels; call the model's own generate, or hand engine.iter_weights() to "
        "a server"
    ),
    r"moe|expert|auto_?ep": "It splits a model's own experts; use those, and set the config's expert_parallel",
    r"sequence|ulysses": "Use UlyssesSPAttentionHF.register_with_transformers, or sequence_parallel_size",
    r"tp_model|auto_?tp|module_inject|_parallel|topology|\.groups": (
        "Set the config's tensor_parallel.autotp_size, or pass an mpu; engine.mesh has the groups"
    ),
    r"profil|timer": "Use FlopsProfiler, torch.profiler, or engine.figures()",
    r"onebit|zoadam|zeroone": "Use Adam; the config's zerocast.compress_gradients cuts the traffic",
    r"op_?builder|build_extension": "It compiles no operators, so remove the step that builds or checks them",
    r"\.ops\.": "Use an optimizer of torch.optim, or name one in the config",
    r"elastic|universal": "A checkpoint loads on any number of ranks as it is, so remove that step",
    r"autotun": "`zerocast plan --help` shows how to find a config that fits",
    r"monitor": "Enable tensorboard or csv_monitor in the config, or log engine.figures()",
    r"curriculum|data_pipeline|data_efficiency|random_ltd": "It schedules no data; do that in your own sampler",
    r"DeepSpeed(Zero)?Config$": "Pass the dict or the file to initialize; engine.config has all its values",
    r"OnDevice": "Build the model under torch.device(...), or under zero.Init",
}
OTHERWISE = "Remove its use, or turn off the option that needs it; or else run this script on DeepSpeed itself"


def complaint(name: str) -> str:
    advice = next((text for pattern, text in ADVICE.items() if re.search(pattern, name, re.IGNORECASE)), OTHERWISE)
    return f"Zerocast does not provide {name}. {advice}"


def refuser(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(complaint(f"{module}.{name}"))

    return refuse
