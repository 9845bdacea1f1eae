"""Muon on a machine that lacks some libraries. tests/c/optimizers.c has the rest."""

import ctypes.util
import os

import pytest
from support import BUILD, run

# It stands in for the loader of a machine without the libraries whose names have one of these words.
LOADER = """
#include <dlfcn.h>
#include <string.h>
void *dlopen(const char *name, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    for (const char **word = (const char *[]){WORDS, 0}; name && *word; word++)
        name = strstr(name, *word) ? "libabsent.so" : name;
    return real(name, flags);
}
"""


def muon_without(folder, *words, status=0):
    (folder / "loader.c").write_text(LOADER.replace("WORDS", ", ".join(f'"{word}"' for word in words)))
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", folder / "loader.so", folder / "loader.c")
    environment = os.environ | {"LD_PRELOAD": str(folder / "loader.so")}
    return run(BUILD / "tests" / "optimizers", "muon_matches_plain_loops", status=status, env=environment, cwd=folder)


@pytest.mark.skipif(not ctypes.util.find_library("blas"), reason="needs a BLAS")
def test_any_blas_takes_the_place_of_onednn(tmp_path):
    assert "[       OK ] muon_matches_plain_loops" in muon_without(tmp_path, "dnnl").stdout


def test_without_either_the_engine_names_what_is_missing(tmp_path):
    printed = muon_without(tmp_path, "dnnl", "blas", "torch", status=1).stderr
    assert "oneDNN (libdnnl.so.2 or .3) or from a BLAS" in printed
