"""Each `initialize` collects garbage, and in a job of many tiny engines that would take most of the time."""

import gc
import importlib


def freeze():
    """Hides all that has been imported from the collector."""
    importlib.import_module("torch._dynamo")  # the first optimizer would import it
    gc.freeze()
