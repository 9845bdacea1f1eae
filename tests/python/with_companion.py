"""Environments with zerocast-deepspeed, and hosts that are this machine."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from support import ROOT, run

SOURCE = ROOT / "companion"
# As with ssh, a shell reads the line in the home folder, with a login's variables alone. The host "down" refuses.
SSH = """#!/bin/sh
printf '%s\\n' "$*" >>"$HOME/ssh.log"
while [ "$1" != -- ]; do shift; done
[ "$2" = down ] && { echo "ssh: connect to host down: Connection refused" >&2; exit 255; }
cd && env -i HOME="$HOME" PATH="$PATH" THIS_HOST="$2" sh -c "$3"
"""


class Environment:
    """A virtual one, with this checkout's Zerocast and without DeepSpeed. It borrows the packages that are named."""

    def __init__(self, folder, borrowed=()):
        venv.create(folder, symlinks=True)
        self.programs = folder / "bin"
        self.python = self.programs / "python"
        (self.packages,) = folder.glob(f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages")
        (self.packages / "checkout.pth").write_text(f"{ROOT / 'python'}\n")
        for path in {path for pattern in borrowed for path in Path(sysconfig.get_path("purelib")).glob(pattern)}:
            if not path.name.startswith(("deepspeed", "zerocast", "__pycache__")):
                (self.packages / path.name).symlink_to(path)
        self.add_program("ssh", SSH)
        self.add_program("hostname", "#!/bin/sh\necho 'Welcome!'; echo '127.0.0.1 ::1 '\n")

    def add_program(self, name, text):
        (self.programs / name).write_text(text)
        (self.programs / name).chmod(0o755)

    def copy_companion(self):
        """What pip would do, in less time."""
        shutil.copytree(SOURCE / "zerocast_deepspeed", self.packages / "zerocast_deepspeed")
        shutil.copy(SOURCE / "zerocast_deepspeed.pth", self.packages)
        self.add_program("zerocast-deepspeed", f"#!{self.python}\nfrom zerocast_deepspeed.links import main\nmain()\n")
        return self

    def variables(self, home, **others):
        path = f"{self.programs}:{os.defpath}"
        return {"PATH": path, "HOME": str(home), "OMP_WAIT_POLICY": "passive"} | others

    def run(self, home, *command, variables=None, **options):
        return run(*command, env=self.variables(home, **variables or {}), **{"cwd": home} | options)
