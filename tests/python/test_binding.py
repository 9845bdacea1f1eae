"""The extension between the package and zerocast.h."""

import gc
import json
import subprocess
import sysconfig

import pytest
from support import BUILD, ROOT, run
from zerocast import ZerocastError, config
from zerocast._library import Attachment, Figures, Handle, TensorSpec, as_plain, call


def compile_against(folder, header, source):
    (folder / "zerocast.h").write_text(header)
    includes = [f"-I{folder}", f"-I{ROOT}", f"-isystem{sysconfig.get_path('include')}"]
    command = ["cc", "-std=c11", "-Werror", "-fsyntax-only", "-DPy_LIMITED_API=0x030A0000", *includes]
    return run(*command, ROOT / "python" / "binding" / source, status=None)


@pytest.mark.parametrize(
    ("source", "old", "new", "words"),
    [
        ("module.c", "int group, double lr);", "int group, float lr);", "zc_set_lr another signature"),
        ("module.c", "ZC_GRADIENT = 1", "ZC_GRAD = 1", "ZC_GRADIENT"),
        ("structs.c", "bool window_ends;", "bool is_last;", "window_ends"),
        ("structs.c", "float *state[ZC_MAX_STATES];", "float *state[2];", "_Generic"),
        ("callbacks.c", "(*allocate)(void *context, size_t bytes)", "(*allocate)(size_t bytes)", "allocate"),
    ],
)
def test_a_header_that_differs_does_not_compile(tmp_path, source, old, new, words):
    header = (ROOT / "include" / "zerocast.h").read_text()
    assert compile_against(tmp_path, header, source).returncode == 0
    refusal = compile_against(tmp_path, header.replace(old, new), source)
    assert refusal.returncode and words in refusal.stderr


def test_it_needs_neither_a_python_nor_a_build_of_the_library():
    needed = subprocess.check_output(["readelf", "-d", BUILD / "python" / "_binding.abi3.so"], text=True)
    assert "libpython" not in needed and "libzerocast" not in needed


def test_a_struct_starts_empty_and_keeps_its_strings():
    attachment = Attachment(name=json.dumps("x" * 100).encode(), shape=(2, 3))
    gc.collect()
    others = [json.dumps("y" * 100).encode() for _ in range(100)]
    assert attachment.name == others[0].replace(b"y", b"x")
    assert (attachment.size, attachment.dtype, attachment.shape[:3]) == (len(bytes(attachment)), None, (2, 3, 0))
    figures = as_plain(Figures(loss=float("nan"), precision=b"bf16"))
    assert (figures["loss"], figures["precision"], figures["actors"]["swapper"]["queued"]) == (None, "bf16", 0)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: TensorSpec(shape=[1] * 9), OverflowError),
        (lambda: TensorSpec(unit=1 << 31), OverflowError),
        (lambda: TensorSpec(name="text"), TypeError),
        (lambda: TensorSpec(colour=1), AttributeError),
        (lambda: call.engine_figures(Handle(), TensorSpec()), TypeError),
        (lambda: call.engine_figures(Handle()), TypeError),
        (lambda: call.config_describe(Handle(), 1, b"read only", 9), TypeError),
        (lambda: call.config_describe(Handle(), 1, bytearray(9), -1), OverflowError),
        (lambda: call.switch_unit(Handle(), -1, 0, (0,), None), ZerocastError),
    ],
)
def test_a_wrong_argument_is_an_exception(mistake, error):
    with pytest.raises(error):
        mistake()


def test_a_handle_is_false_once_it_is_freed():
    with config.loaded("zero3") as handle:
        assert handle and config.resolve(handle, 2)["zero_optimization"]["stage"] == 3
    assert not handle
