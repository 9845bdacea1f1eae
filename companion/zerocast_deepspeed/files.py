"""Reads a hostfile, and the variables of .deepspeed_env."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .commands import Refused


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is neither empty nor a comment, after its place for a message."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
    # Windows' editors and PowerShell write these marks.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if "\0" in line:
            raise Refused(f"{path}, line {number}: this is not text")
        if line.strip() and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}", line.strip()


def read_hostfile(path: Path) -> dict[str, int]:
    """Each host's slots, in the file's order."""
    hosts: dict[str, int] = {}
    for place, line in _lines(path):
        # Open MPI's hostfiles may also have max_slots.
        found = re.fullmatch(r"(\S+)\s+slots\s*=\s*([0-9]{1,6})(\s+max[-_]slots\s*=\s*[0-9]+)?\s*(#.*)?", line)
        if not found or not found[1].isprintable():
            raise Refused(f"{place}: {line[:80]!r} must be a host and its GPUs, as in `worker-1 slots=8`")
        if found[1] in hosts:
            raise Refused(f"{place}: {found[1]} is listed twice")
        hosts[found[1]] = int(found[2])
    if not any(hosts.values()):
        raise Refused(f"{path} lists no slots; it needs lines such as `worker-1 slots=8`")
    return hosts


def read_variables() -> list[tuple[str, str, bool]]:
    """Those of the home folder, and then of this one: a name, a value, and whether $NAME in that is to be replaced."""
    chosen = os.environ.get("DS_ENV_FILE")
    folders = (Path(os.path.expanduser("~")), Path.cwd())
    paths = [path for path in dict.fromkeys(f / (chosen or ".deepspeed_env") for f in folders) if path.exists()]
    if chosen and not paths:
        raise Refused(f"DS_ENV_FILE is {chosen}, and there is no such file here or in the home folder")
    variables = []
    for place, line in (entry for path in paths for entry in _lines(path)):
        # The message leaves out the line, which may have a secret.
        if not (found := re.fullmatch(r"""(?:export\s+)?([^\s=]+)\s*=\s*(["']?)(.*)\2""", line)):
            raise Refused(f"{place}: it must have the form NAME=VALUE")
        variables.append((found[1], found[3], found[2] != "'"))
    return variables
