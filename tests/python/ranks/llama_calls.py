"""Prints the package's calls to the runtime in a steady step of a Llama, with the unit or tensor of each."""

import functools
import inspect
import json
import sys

import torch
import zerocast
from transformers import LlamaConfig, LlamaForCausalLM
from zerocast._library import call
from zerocast.gathering import NO_UNIT

# They only read or set a field.
TRIVIAL = {"engine_describe", "get_run_counts", "name_calls", "backward_seed"}
SUBJECTS = {"switch_unit": 2, "grad_put": 1}  # which argument it is

shape, config = map(json.loads, sys.argv[1:])
engine, *_ = zerocast.initialize(model=LlamaForCausalLM(LlamaConfig(**shape, num_hidden_layers=3)), config=config)
calls = []


def record(name, function, *arguments):
    subject = arguments[SUBJECTS[name]] if name in SUBJECTS else NO_UNIT
    calls.append([name] if subject == NO_UNIT else [name, subject])
    return function(*arguments)


for name, function in inspect.getmembers(call, inspect.isbuiltin):
    if name not in TRIVIAL:
        setattr(call, name, functools.partial(record, name, function))
tokens = torch.zeros(1, 4, dtype=torch.long)
for _ in range(2):
    calls.clear()
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
print(json.dumps(calls))
