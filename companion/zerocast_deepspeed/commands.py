"""What the commands share: their refusals, and the way to the `zerocast` command."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from .conflict import conflict

BAD_INPUT = 2
# Runs a file's `main` as the command `zerocast`. As a script, the file would have its neighbours shadow other modules.
AS_ZEROCAST = """import sys
sys.path[:] = filter(None, sys.path)
names = {"__file__": sys.argv[1]}
exec(open(sys.argv[1], "rb").read(), names)
sys.argv[:2] = ["zerocast"]
names["main"]()"""


class Refused(Exception):
    """Bad input. The text says what to do."""


@contextlib.contextmanager
def refusals(command: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        print(f"{command}: {refusal}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def refuse_real_deepspeed() -> None:
    if sentence := conflict():
        raise Refused(sentence)


def zerocast(*arguments: str) -> list[str]:
    """The command of this Python's Zerocast, which need not be on PATH. Importing the package would import PyTorch."""
    spec = find_spec("zerocast")
    if not spec or not spec.origin:
        raise Refused(f"{sys.executable} has no Zerocast; install that beside zerocast-deepspeed")
    return [sys.executable, "-c", AS_ZEROCAST, str(Path(spec.origin).with_name("command.py")), *arguments]
