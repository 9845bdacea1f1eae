"""The checks that run the C programs. Each takes the machine first, and the attempt last."""

import json
import re
import shutil

from machine import ROOT
from runner import Failure, Skip

GPU = "cuda:0"
TRAIN = ["train", "--data", ROOT / "LICENSE", "--set=train_micro_batch_size_per_gpu=1"]
TRAIN += ["--set=zero_optimization.stage3_param_persistence_threshold=0"]


def gpu_works(machine, attempt):
    if not machine.is_simulated and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv,noheader"]
        attempt.facts["summary"] = attempt.run(["sh", "-c", '"$@" || true', "sh", *query]).strip()
    try:
        gpu_checks(machine, 1, ["collectives"], attempt)
    except Failure as failure:
        if "cuda cannot be used" in str(failure):
            machine.unusable = "there is no GPU to use"
        raise


def gpu_checks(machine, ranks, arguments, attempt):
    machine.launch(attempt, ranks, machine.program("gpu-checks"), GPU, *arguments)


def same_digest(machine, ranks, attempt):
    expected, found = (
        re.findall(r"^[0-9a-f]{16}$", machine.launch(attempt, *job, "digest"), re.M)
        for job in [(1, machine.program("gpu-checks"), "cpu"), (ranks, machine.program("gpu-checks"), GPU)]
    )
    if not expected or found != expected:
        raise Failure(f"the digests are {found}, and the CPU's {expected}")


def same_losses(machine, ranks, tolerance, flags, attempt):
    steps = 2 if machine.is_simulated else 10
    for device in ("cpu", GPU):
        log = attempt.folder / f"{device}.json"
        command = [machine.program("zerocast"), *TRAIN, f"--device={device}", f"--steps={steps}", f"--log-json={log}"]
        machine.launch(attempt, ranks, *command, *flags)
        events = map(json.loads, log.read_text().splitlines())
        attempt.facts[device] = [event["loss"] for event in events if event["event"] == "step"]
    expected, found = attempt.facts["cpu"], attempt.facts[GPU]
    if not len(expected) == len(found) == steps or not all(
        a and b and abs(b / a - 1) <= tolerance for a, b in zip(expected, found, strict=True)
    ):
        raise Failure(f"the losses differ by more than {tolerance}: {found}, and the CPU's {expected}")


def sanitized(machine, tool, whose, attempt):
    if machine.is_simulated:
        raise Skip("compute-sanitizer needs a real GPU")
    if not machine.sanitizer:
        raise Skip("compute-sanitizer is neither on PATH nor in the CUDA toolkit")
    # The programs check the results of their calls themselves, and some may fail by design.
    command = [machine.sanitizer, f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=20"]
    if whose == "runtime":
        command += [machine.program("gpu-checks"), GPU, "kernels"]
    else:
        # The trainer's kernels are in anonymous namespaces, and cuBLASLt's are not ours to check.
        command += ["--kernel-name", "kns=_GLOBAL__N_", machine.program("zerocast"), *TRAIN]
        command += [f"--device={GPU}", "--config=bf16", "--steps=1"]
    try:
        output = machine.launch(attempt, 1, *command)
    except Failure:
        if "Device not supported" in attempt.log.read_text(errors="replace"):
            raise Skip("compute-sanitizer does not support this device") from None
        raise
    if not (summary := re.search(r"\w+ SUMMARY: .*", output)):
        raise Failure("compute-sanitizer printed no summary")
    attempt.facts["summary"] = summary[0]


def speed(machine, attempt):
    machine.launch(attempt, 1, machine.program("gpu-speed"), *(["quick"] if machine.is_simulated else []))
    facts = attempt.facts
    facts["summary"] = f"update {facts['update_gb_s']} GB/s, copy {facts['copy_gb_s']} GB/s; "
    facts["summary"] += f"small state {facts['small_state_speedup']} times as fast; "
    facts["summary"] += f"{facts['tokens_s']} tokens/s" + (f", MFU {facts['mfu']:.0%}" if facts["mfu"] else "")
