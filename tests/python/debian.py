"""A minimal Debian in a folder, from this machine's mirror. It has no compiler, no CUDA and none of our libraries."""

import os
import shutil

import pytest
from support import run


def make_root(root, *flags):
    if os.geteuid() or not all(map(shutil.which, ["debootstrap", "ip"])):
        pytest.skip("a root of Debian's needs debootstrap, ip, and root's rights")
    sources = run("apt-get", "indextargets", "--format", "$(CODENAME) $(REPO_URI)", "Label: Debian").stdout
    release, mirror = min(sources.splitlines()).split()
    run("unshare", "--mount", "debootstrap", *flags, "--variant=minbase", release, root, mirror, timeout=1800)
    if (root / "proc").is_symlink():  # as debootstrap leaves it in a container
        (root / "proc").unlink()
    (root / "proc").mkdir(exist_ok=True)
    return root
