"""The zero_to_fp32.py that people expect in a checkpoint's folder. It only calls this package's `__main__`."""

from __future__ import annotations

import contextlib
import secrets
import warnings
from pathlib import Path

SCRIPT = b'''#!/usr/bin/env python
"""Writes this checkpoint's whole weights in fp32: python zero_to_fp32.py . out/"""

try:
    from zerocast.to_fp32.__main__ import main
except ModuleNotFoundError as error:
    raise SystemExit(f"zero_to_fp32.py needs a Python that has Zerocast: {error}")

raise SystemExit(main("zero_to_fp32.py"))
'''


def leave_script(folder: Path) -> None:
    """It replaces DeepSpeed's, which cannot read ours. A checkpoint is good without it, so a failure only warns."""
    path, draft = folder / "zero_to_fp32.py", folder / f".zero_to_fp32-{secrets.token_hex(4)}"
    try:
        if path.is_file() and path.read_bytes() == SCRIPT:
            return
        folder.mkdir(parents=True, exist_ok=True)  # a save in the background may not have got that far
        draft.write_bytes(SCRIPT)
        mode = draft.stat().st_mode
        with contextlib.suppress(OSError):  # some file systems have no modes
            draft.chmod(mode | (mode & 0o444) >> 2)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(f"cannot write {path}: {error.strerror}; python -m {__name__} does the same", stacklevel=1)
