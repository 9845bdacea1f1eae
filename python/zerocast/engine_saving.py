"""An engine's checkpoints, and its whole weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from . import (
    checkpoints,
    stored_codes,
    stored_optimizer,
    weight_stream,
)
from ._library import (
    LoadOptions,
    SaveOptions,
    call,
)
from .engine_life import EngineLife
from .engine_settings import GATHER_ON_SAVE
from .import_deepspeed.source import find_checkpoint
from .initial_shards import read_all, spill_file_for
from .own_state import OwnState
from .rendezvous import Place
from .zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


class EngineSaving(EngineLife):
    def _entries(self) -> checkpoints.Entries:
        return checkpoints.entries_of(self.module)

    def _has_own_scheduler(self) -> bool:
        return "scheduler" not in self.config and hasattr(self.lr_scheduler, "state_dict")

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Saves the weights, the optimizer, the scheduler and the counters in the folder `save_dir/tag`.

        It returns once the checkpoint is safe on disk, unless the config has it saved in the background. See
        docs/checkpoints.md.

        - `tag` is by default `global_stepN`, after N steps.
        - `client_state` is a dict of the script's own values, which `load_checkpoint` returns.
        - `exclude_frozen_parameters` leaves out the weights that are not trained, such as the base model under LoRA.
        """
        self._check_joined()
        self._synchronize(Place.SAVE)
        host_state = stored_optimizer.describe(self._planner) | {
            "client_state": client_state or {},
            "micro_steps": self.micro_steps,
            **({"recovery_state": self.recovery_state} if self.recovery_state else {}),
            "lr_scheduler": self.lr_scheduler.state_dict() if self._has_own_scheduler() else None,
        }
        options = SaveOptions(folder=os.fsencode(save_dir), tag=None if tag is None else str(tag).encode())
        options.leaves_latest, options.without_frozen = not save_latest, exclude_frozen_parameters
        checkpoints.save(self._state, self.module, self._entries(), host_state, options)
        return True

    def wait_for_checkpoint(self) -> None:
        """Collective. Waits until a save in the background is safe on disk, and raises if it has failed."""
        if not self._progress:
            call.await_checkpoint(self._state.handle)

    def load_checkpoint(
        self,
        load_dir: str | Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Loads a checkpoint from any number of ranks, and returns its path and its `client_state`.

        - `tag` is by default the one that the file `latest` names. Without that file, it warns and returns
          `(None, None)`.
        - `load_module_strict=False` allows tensors that only the model or only the checkpoint has.
        - `load_optimizer_states` and `load_lr_scheduler_states` say whether to load those two.
        - `load_module_only` loads the model alone, without the optimizer, the scheduler or the counters.
        - `custom_load_fn` loads the module in its own way; see docs/deepspeed-api.md#checkpoints.
        """
        options = LoadOptions(folder=os.fsencode(load_dir), tag=None if tag is None else str(tag).encode())
        options.lenient, options.without_counters = not load_module_strict, load_module_only
        options.without_optimizer = load_module_only or not load_optimizer_states or not self.optimizer
        options.without_schedule = load_module_only or not load_lr_scheduler_states
        loaded = self._load_by(custom_load_fn, load_dir, tag, options)
        self._take_snapshot()
        return loaded

    def _take_snapshot(self) -> None:
        """Collective. For zerocast.recovery."""
        if self._recovers:
            note = self._own_state.pack()
            call.snapshot(self._state.handle, note, len(note))

    @functools.cached_property
    def _own_state(self) -> OwnState:
        return OwnState(self)

    def _load_by(
        self, custom_load_fn: Callable[..., Any] | None, load_dir: str | Path, tag: object, options: LoadOptions
    ) -> tuple[str | None, dict[str, Any] | None]:
        self._synchronize(Place.LOAD)
        if not custom_load_fn or (tag is None and not (Path(load_dir) / "latest").exists()):
            return self._load(load_dir, options)
        folder = find_checkpoint(Path(load_dir), None if tag is None else str(tag))
        if not (folder / "manifest.json").exists():
            return self._load(load_dir, options)  # which says what is there instead
        weights = get_fp32_state_dict_from_zero_checkpoint(folder.parent, folder.name, lazy_mode=True)
        custom_load_fn(src={name: value.contiguous() for name, value in weights.items()}, dst=self.module)
        self._synchronize(Place.LOAD)
        if options.without_counters:
            return str(folder), checkpoints.read_host_state(folder, self.global_rank).get("client_state", {})
        options.lenient = True
        with self._keeping_module():
            return self._load(load_dir, options)

    @contextlib.contextmanager
    def _keeping_module(self) -> Iterator[None]:
        """Collective. A master weight that is loaded meanwhile stays if the kept weight is its cast."""
        state, (_, buffers, extras) = self._state, checkpoints.entries_of(self.module)
        file = spill_file_for(self.config["zero_optimization"]["offload_param"], state.world)
        shards = {
            slot.name: slot.new_shard(whole, file)
            for batch in state.batches(slot for slot in state.slots if slot.original is slot)
            for slot, whole in zip(batch, state.read_weights(batch), strict=True)
        }
        copies, extras = [(buffer, buffer.clone()) for buffer in buffers.values()], copy.deepcopy(extras)
        yield
        state.prepare_for_writes()
        for batch in state.batches(slot for slot in state.slots if slot.name in shards):
            state.write_weights(batch, read_all([shards.pop(slot.name) for slot in batch]))
        state.refresh()
        for buffer, values in copies:
            buffer.data.copy_(values)
        for name, extra in extras.items():
            self.module.get_submodule(name.rpartition(".")[0]).set_extra_state(extra)

    def _load(self, load_dir: str | Path, options: LoadOptions) -> tuple[str | None, dict[str, Any] | None]:
        stored_optimizer.follow_checkpoint(self._planner, options)
        is_strict, entries = not options.lenient, self._entries()
        as_buffers = stored_codes.kept_as_buffers(self._state, entries[0], options)
        if not (loaded := checkpoints.load(self._state, self.module, entries, options, as_buffers)):
            warnings.warn(f"{load_dir} has no file `latest`, so nothing was loaded", stacklevel=2)
            return None, None
        path, host_state, other_buffers, codes = loaded
        # A layer that is frozen here may have state in the checkpoint, which it needs once it is unfrozen.
        trained = set() if options.without_optimizer or self._planner.passes else set(host_state.get("trained", ()))
        if more := [id(s.parameter) for s in self._state.slots if s.group and not s.trainable and s.name in trained]:
            self._planner.move(also_trained=more)
            options.tag = os.fsencode(Path(path).name)
            checkpoints.load(self._state, self.module, self._entries(), options, as_buffers)
        self._restore(host_state, options)
        other_buffers += stored_codes.restore(self.module, codes)
        if other_buffers and is_strict:
            raise ValueError(f"all else is loaded, but these buffers differ: {', '.join(other_buffers)}")
        return path, host_state.get("client_state", {})

    def _restore(self, host_state: dict[str, Any], options: LoadOptions) -> None:
        state, info = self._state, self._state.describe()
        self._window.close()
        state.count_change(slot.placement for slot in state.slots)
        state.refresh()
        self.global_steps, self.skipped_steps, self.global_samples = info.steps, info.skipped_steps, info.samples
        if not options.without_counters:
            self.micro_steps = host_state.get("micro_steps", 0)
            self.recovery_state.update(host_state.get("recovery_state", {}))
        if not options.without_optimizer:
            with_rates = not options.without_schedule or (self._had_scheduler and self.lr_scheduler is None)
            stored_optimizer.restore(self._planner, host_state, with_rates)
        if self.optimizer and not options.without_schedule:
            if self._has_own_scheduler() and (saved := host_state.get("lr_scheduler")):
                # A warm start takes its place in the schedule from the checkpoint, and its rates from the new run.
                own = self.lr_scheduler.state_dict() if options.without_optimizer else {}
                self.lr_scheduler.load_state_dict(
                    saved | {key: own[key] for key in ("base_lrs", "_last_lr") if key in own}
                )
            self._read_rates()
        if self.optimizer:
            self._show_loss_scale()

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Collective. Only rank 0 gets it. Transformers and Accelerate call it by this name."""
        self._check_joined()
        self._synchronize(Place.SAVE)
        return checkpoints.whole_state_dict(self._state, self._entries(), exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict  # OpenRLHF's name for it

    def save_16bit_model(
        self, save_dir: str | Path, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Collective. Rank 0 writes the model's whole `state_dict()` to one file, and all ranks return True.

        A `save_filename` that ends in `.safetensors` is written without holding the whole model.
        `exclude_frozen_parameters` leaves out the weights that are not trained. At stage 3 the config must set
        `stage3_gather_16bit_weights_on_model_save`; otherwise it warns, saves nothing and returns False.
        """
        if self.zero_optimization_stage() == 3 and not self.zero_gather_16bit_weights_on_model_save():
            warnings.warn(f"nothing was saved, because zero_optimization.{GATHER_ON_SAVE} is false", stacklevel=2)
            return False
        self._check_joined()
        self._synchronize(Place.SAVE)
        slots, buffers, extras = self._entries()
        slots = {
            name: its for name, its in slots.items() if its.parameter.requires_grad or not exclude_frozen_parameters
        }
        checkpoints.save_whole_weights(self._state, (slots, buffers, extras), Path(save_dir) / save_filename)
        return True

    def save_fp16_model(self, save_dir: str | Path, save_filename: str = "pytorch_model.bin") -> bool:
        return self.save_16bit_model(save_dir, save_filename)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        entries = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                entries.pop(prefix + name, None)
        return entries

    def iter_weights(
        self,
        bucket_bytes: int = weight_stream.BUCKET_BYTES,
        *,
        merge_lora: bool = False,
        as_published: bool = False,
        module: nn.Module | None = None,
        to_rank: int | None = None,
    ) -> Iterator[weight_stream.Bucket]:
        """Collective, as is taking each item. Yields the whole weights as lists of `(name, tensor)`.

        For `bucket_bytes`, `merge_lora`, `as_published`, `module` and `to_rank`, see docs/rl.md.
        """
        self._check_joined()
        self._synchronize(Place.WEIGHTS)
        part = self.module if module is None else module
        return weight_stream.iter_weights(self._state, part, bucket_bytes, merge_lora, as_published, to_rank)
