"""Prints the package's calls to the runtime in a steady step of a Llama, with the unit or tensor of each."""

import json
import sys

import torch
import zerocast
from transformers import LlamaConfig, LlamaForCausalLM
from zerocast import _library

# They only read or set a field.
TRIVIAL = {"engine_describe", "name_calls"}
WITH_SUBJECT = {"acquire", "release", "weights", "grad_put"}

shape, config = map(json.loads, sys.argv[1:])
engine, *_ = zerocast.initialize(model=LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=3)), config=config)
real, calls = type(_library.call)(), []


class Recorder:
    def __getattr__(self, name):
        def record(*arguments):
            if name not in TRIVIAL:
                calls.append([name, arguments[1]] if name in WITH_SUBJECT else [name])
            return getattr(real, name)(*arguments)

        return record


vars(_library.call).clear()
_library.call.__class__ = Recorder
tokens = torch.zeros(1, 4, dtype=torch.long)
for _ in range(2):
    calls.clear()
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
print(json.dumps(calls))
