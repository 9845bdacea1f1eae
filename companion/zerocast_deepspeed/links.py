"""Adds the commands deepspeed, ds and ds_report to this environment, or removes them.

pip cannot do that safely: it would overwrite DeepSpeed's own commands, and delete them on uninstall.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

from .commands import Refused, refusals, refuse_real_deepspeed

MODULES = {"deepspeed": "launcher", "ds": "launcher", "ds_report": "report"}
MARK = "#!/bin/sh\n# Made by `zerocast-deepspeed link`.\n"
# A file, and no symbolic link: an installer of DeepSpeed could write through that.
SCRIPT = """\
if [ ! -e {package} ]; then
    echo "$0: zerocast-deepspeed has been uninstalled; install it again, or delete this file" >&2
    exit 127
fi
exec {python} -c 'import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()' "$@"
"""


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK.encode()


def link(folder: Path) -> None:
    refuse_real_deepspeed()
    for path in (folder / name for name in MODULES):
        if os.path.lexists(path) and not _is_ours(path):
            raise Refused(f"{path} belongs to something else; remove it, or name another folder with --folder")
    folder.mkdir(parents=True, exist_ok=True)
    places = {"package": shlex.quote(__file__), "python": shlex.quote(sys.executable)}
    for name, module in MODULES.items():
        (path := folder / name).write_bytes(
            os.fsencode(MARK + SCRIPT.format(module=f"{__package__}.{module}", **places))
        )
        path.chmod(0o755)
        print(f"added {path}")


def unlink(folder: Path) -> None:
    ours = [folder / name for name in MODULES if _is_ours(folder / name)]
    for path in ours:
        path.unlink()
        print(f"removed {path}")
    if not ours:
        print(f"{folder} has no command of zerocast-deepspeed's to remove")


def main() -> None:
    parser = argparse.ArgumentParser("zerocast-deepspeed", description=__doc__)
    parser.add_argument("action", choices=["link", "unlink"])
    parser.add_argument("--folder", type=Path, default=Path(sys.argv[0]).parent, help="instead of this command's own")
    flags = parser.parse_args()
    with refusals(parser.prog):
        try:
            (link if flags.action == "link" else unlink)(flags.folder.absolute())
        except OSError as error:
            raise Refused(f"{error}; name a folder that you may write to with --folder") from None
