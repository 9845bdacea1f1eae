"""Turns a ZeRO 1-3 checkpoint of DeepSpeed's into one of Zerocast's, which loads on any layout.

example: python -m zerocast.import_deepspeed old/checkpoint-500 new/checkpoint-500
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from ..to_fp32 import SCRIPT
from .pickles import Refused
from .source import Source, find_checkpoint, refusing_nonsense
from .writer import write_checkpoint, write_durably

NOT_COPIED = ("latest", "zero_to_fp32.py", "zero_to_torch.py")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def convert(folder: Path, tag: str | None, destination: Path) -> Source:
    """The destination appears whole, or not at all."""
    if os.path.lexists(destination):
        raise Refused(f"{destination} exists already; name a new folder")
    source = Source(find_checkpoint(folder, tag))
    tag = source.folder.resolve().name if source.folder == folder else source.folder.name
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=destination.parent) as scratch:
        (draft := Path(scratch) / "draft").mkdir()
        with refusing_nonsense(source.folder):
            write_checkpoint(source, draft / tag)
        write_durably(draft / "latest", [os.fsencode(tag)])
        write_durably(draft / "zero_to_fp32.py", [SCRIPT])
        # A trainer keeps its own state beside the tag.
        for path in folder.iterdir() if source.folder != folder else ():
            if path.is_file() and path.name not in NOT_COPIED:
                _sync(shutil.copyfile(path, draft / path.name))
        _sync(draft / tag)
        _sync(draft)
        draft.rename(destination)
    _sync(destination.parent)
    return source


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m zerocast.import_deepspeed", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("source", type=Path, help="the folder that save_checkpoint was given, or one tag's")
    parser.add_argument("destination", type=Path, help="a new folder")
    parser.add_argument("--tag", help="instead of the one that `latest` names")
    flags = parser.parse_args()
    try:
        source = convert(flags.source, flags.tag, flags.destination)
    except (ValueError, OSError) as error:
        print(f"zerocast: {error}", file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2
    print(
        f"{flags.destination}: step {source.facts['global_steps']}, {len(source.parameters)} tensors and the state of "
        f"{source.family}, from stage {source.stage} on {len(source.shards)} ranks"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
