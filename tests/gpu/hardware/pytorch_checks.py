"""The checks that run the PyTorch package. Each takes the machine first, and the attempt last."""

import re

from machine import HERE
from runner import Failure, Skip

TRAINER, SPEED, LARGE = (HERE / "ranks" / f"{name}.py" for name in ("under_trainer", "speed", "large"))
# Without the shell, the launcher would end the survivor, which must end by itself.
TELLS_ITS_END = ["sh", "-c", '"$@"; echo "rank $RANK ended with $? at $(date +%s.%N)"', "sh"]
SURVIVOR_S = 30


def package_loads(machine, attempt):
    code = "import torch, zerocast; print(f'loaded Zerocast {zerocast.__version__}, PyTorch {torch.__version__}')"
    attempt.facts["summary"] = re.search("^loaded (.*)", machine.launch_python(attempt, 1, "-c", code), re.M)[1]


def trainer(machine, ranks, stage, cases, attempt):
    trace = ["--trace", machine.out / "trace-two-ranks.json"] if (ranks, stage, cases[0]) == (2, 3, "sgd") else []
    machine.launch_python(attempt, ranks, TRAINER, f"--stage={stage}", *trace, *cases)
    worst = max(error for case in cases for error in attempt.facts[case].values())
    attempt.facts["summary"] = f"worst relative error {worst:.1e}"


def killed_rank(machine, case, attempt):
    output = machine.launch_python(attempt, 2, TRAINER, "--stage=3", case, wrapper=TELLS_ITS_END)
    ends = re.findall(r"rank (\d) ended with (\d+) at ([\d.]+)", output)
    (_, status, ended), (_, victim_status, killed) = sorted(ends)
    if victim_status != "137":
        raise Failure(f"rank 1 ended with {victim_status} before it could be killed")
    attempt.facts["survivor_s"] = seconds = round(float(ended) - float(killed), 1)
    attempt.facts["summary"] = f"rank 0 ended with {status} after {seconds} s"
    if status == "0" or seconds > SURVIVOR_S:
        raise Failure(attempt.facts["summary"])
    # In PyTorch's collective, PyTorch may be the first to notice, and then the words are its own.
    if case == "sgd+killed" and not re.search(r"ZerocastError: .*rank 1\b|zerocast: .*rank 1\b", output):
        raise Failure("rank 0 did not name rank 1")


def speed(machine, losses_of, engine, attempt):
    """`losses_of` is shared by these checks, so that each is compared with plain PyTorch."""
    machine.launch_python(attempt, 1, SPEED, engine, machine.out / f"trace-{engine}.json.gz", is_alone=True)
    facts = attempt.facts
    facts["summary"] = f"step {facts['step_ms']} ms, host {facts['host_ms']} ms, "
    facts["summary"] += f"{facts['device_mib']} MiB, start-up {facts['start_s']} s"
    first, *_, last = losses_of[engine] = [float(loss) for loss in facts["losses"]]
    if engine == "plain":
        if not last < first:
            raise Failure(f"the loss does not fall: {facts['losses']}")
        return
    if "plain" not in losses_of:
        raise Skip(f"there are no losses of plain PyTorch to compare with; {facts['summary']}")
    # The engines round to bf16 in different places, so only the size of the fall can agree.
    start, *_, end = losses_of["plain"]
    fall = 0 if engine == "no-update" else start - end
    if not (abs(first - start) <= 0.01 * start and abs(first - last - fall) <= 0.2 * (start - end)):
        raise Failure(f"the losses are {facts['losses']}, and plain PyTorch's {losses_of['plain']}")


def large_model(machine, name, attempt):
    machine.launch_python(attempt, 1, LARGE, name, is_alone=True)
    facts = attempt.facts
    facts["summary"] = f"{facts['tokens_s']} tokens/s, {facts['device_mib']} MiB, {facts['host_peak_mib']} on the host"
    if not facts["losses"][1] < facts["losses"][0]:
        raise Failure(f"the loss does not fall: {facts['losses']}")
