"""What sequence parallelism and tiling both need to change the forward pass of a Transformers model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

IGNORED = -100  # the label that no loss counts
Wrapper = TypeVar("Wrapper", bound="Forward")


class _Thread(threading.local):
    runs_head_alone = False  # the tiled loss is calling a model for its head and loss, on one tile


thread = _Thread()


class Forward:
    """Takes the place of one module's `forward`, which PEFT calls without running hooks. It is no closure, so that a
    copy of the module gets its own."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.wrap()
        vars(module).setdefault("_zerocast_forwards", {})[type(self)] = self

    def wrap(self) -> None:
        self.had_own, self.__wrapped__ = "forward" in vars(self.module), self.module.forward
        self.module.forward = self

    def unwrap(self) -> None:
        del self.module.forward
        if self.had_own:
            self.module.forward = self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def of(cls: type[Wrapper], module: nn.Module) -> Wrapper | None:
        return vars(module).get("_zerocast_forwards", {}).get(cls)

    @classmethod
    def on(cls: type[Wrapper], module: nn.Module) -> Wrapper:
        return cls.of(module) or cls(module)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(argument_names(self.module)[: len(args)], args, strict=True)) | kwargs


def argument_names(module: nn.Module) -> list[str]:
    return _names_after_self(type(module).forward)


@functools.cache
def _names_after_self(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object an attribute of its own for a while."""
    fields = vars(owner)
    earlier = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        del fields[name]
        fields.update(earlier)


def pretrained_in(module: nn.Module) -> list[Any]:
    """The outermost Transformers models, also behind PEFT's wrappers or the script's."""
    if not (library := sys.modules.get("transformers.modeling_utils")):
        return []
    if isinstance(module, library.PreTrainedModel):
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in pretrained_in(child)))


def body_of(model: Any) -> Any:
    """The model without its head. Llama 4 names its `base_model` wrongly."""
    inner = [its for child in model.children() for its in pretrained_in(child)]
    return inner[0] if model.base_model is model and model.can_generate() and len(inner) == 1 else model.base_model


def decoder_of(model: Any) -> Any:
    """The part that runs the layers over the text. What BERT's heads call `decoder` is a linear layer."""
    found = body_of(model).get_decoder()
    if pretrained_in(found) != [found]:
        return body_of(model)
    return found if found is model else decoder_of(found)


def predicts_next_token(model: Any) -> bool:
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    is_named_so = any(kind.__name__.endswith(endings) for kind in type(model).__mro__)
    return is_named_so and not getattr(model.config, "is_encoder_decoder", False)


@functools.cache
def _hands_on_loss(forward: Callable[..., Any]) -> bool:
    """Only the source tells before a pass has run."""
    try:
        source = inspect.getsource(forward)
    except (OSError, TypeError):
        return False
    return bool(re.search(r"self\.loss_function\((?:[^()]|\([^()]*\))*\*\*\w*kwargs", source))


def takes_shift_labels(model: nn.Module) -> bool:
    """Whether its forward leaves the loss to `loss_function`, and passes `shift_labels` and the count of labels on."""
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    return predicts_next_token(model) and any(map(_hands_on_loss, forwards))


def shifted(labels: Tensor) -> Tensor:
    """For each position, the label of the next."""
    return nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def count_labels(labels: Tensor) -> Tensor:
    """At least 1, so that a batch without labels has a gradient of zero."""
    return (labels != IGNORED).sum().clamp(min=1)
