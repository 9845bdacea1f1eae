"""Runs checks within a budget of time, whatever they do, and keeps the report on disk up to date."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass

POLL_S, LOG_BYTES = 0.02, 200_000
NO_TIME = "the time was used up before its turn"


class Failure(Exception):
    pass


class Skip(Exception):
    pass


@dataclass
class Check:
    name: str
    function: Callable  # takes an Attempt, and passes by returning
    seconds: float  # its deadline
    ranks: int = 1


@dataclass
class Phase:
    checks: list[Check]
    ends_at: float  # in seconds since the start
    ranks: int  # how many may run at once; a larger check runs alone


class Attempt:
    """What a running check has: a folder, a log, a deadline, and facts for the report."""

    def __init__(self, folder, seconds, stopping):
        folder.mkdir()
        self.folder, self.log, self.facts = folder, folder / "output.log", {}
        self.seconds, self.deadline, self._stopping = seconds, time.monotonic() + seconds, stopping
        self.log.touch()

    def note(self, text):
        with self.log.open("a") as log:
            print(text, file=log)

    def run(self, command, environment=None):
        """Returns what it printed. A printed line `facts {JSON}` goes into the report, also after a failure."""
        command = [*map(str, command)]
        self.note(f"$ {shlex.join(command)}")
        start = self.log.stat().st_size
        # A file, since a pipe would stay open for as long as any stray child lives.
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **streams)
        has_ended = self._await(process)
        # The leader has not been reaped, so the group's number cannot be anyone else's.
        os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process in the driver may outlast even that
            process.wait(2)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        for found in re.findall(r"^facts (\{.*\})$", output, re.M):
            self.facts |= json.loads(found, parse_constant=str)
        if not has_ended:
            raise Failure("interrupted" if self._stopping.is_set() else f"it did not end within {self.seconds:.0f} s")
        if process.returncode:
            raise Failure(f"exit status {process.returncode}: {likely_cause(output)}")
        return output

    def _await(self, process):
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if self._stopping.wait(POLL_S) or time.monotonic() > self.deadline:
                return False
        return True


def likely_cause(output):
    """The first complaint, since later ones tend to follow from it."""
    complaint = re.search(
        r"^.*(\wError: |simulated GPU of|cannot be used|NCCL WARN|=== (Invalid|Error)).*", output, re.M
    )
    lines = [line for line in output.splitlines() if line.strip() and "exited with status" not in line]
    return (complaint[0] if complaint else lines[-1] if lines else "it printed nothing").strip()[:300]


def shortened(log):
    text = log.read_text(errors="replace")
    return text if len(text) <= 2 * LOG_BYTES else f"{text[:LOG_BYTES]}\n[...]\n{text[-LOG_BYTES:]}"


class Runner:
    """Writes results.json and logs.txt into `out`. The JSON starts with `header`."""

    def __init__(self, out, scratch, header, start):
        self._out, self._scratch, self._header, self._start = out, scratch, header, start
        self._results, self._stopping = {}, threading.Event()
        (out / "logs.txt").write_text("")

    def stop(self):
        """Ends the running checks, and skips the rest. A signal handler may call it."""
        self._stopping.set()

    def run(self, phases):
        """Returns whether all checks had their turn, some passed, and none failed."""
        self._results = {check.name: {"status": "waiting"} for phase in phases for check in phase.checks}
        self._write()
        left = [self._run_phase(phase) for phase in phases]
        # What found no time in its own phase gets whatever the last one leaves.
        again = [Phase(checks, phases[-1].ends_at, phase.ranks) for checks, phase in zip(left, phases, strict=True)]
        unstarted = [check for phase in again for check in self._run_phase(phase)]
        for check in unstarted:
            self._record(check, {"status": "skipped", "why": "interrupted" if self._stopping.is_set() else NO_TIME})
        counts = self._counts()
        print(", ".join(f"{count} {status}" for status, count in counts.items()), flush=True)
        return counts["passed"] > 0 and not (counts["failed"] or unstarted)

    def _elapsed(self):
        return time.monotonic() - self._start

    def _run_phase(self, phase):
        """Starts its checks in order, and returns those for which too little time was left."""
        waiting, running, left = list(phase.checks), {}, []
        with ThreadPoolExecutor(phase.ranks) as threads:
            while waiting or running:
                busy = sum(check.ranks for check in running.values())
                if waiting and (not running or busy + waiting[0].ranks <= phase.ranks):
                    check = waiting.pop(0)
                    seconds = min(check.seconds, phase.ends_at - self._elapsed())
                    # Deadlines are generous, but with a sliver of one, a sound check would seem to hang.
                    if seconds < check.seconds / 3 or self._stopping.is_set():
                        left.append(check)
                    else:
                        running[threads.submit(self._attempt, check, seconds)] = check
                    continue
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    self._record(running.pop(done), *done.result())
        return left

    def _attempt(self, check, seconds):
        began = self._elapsed()
        attempt = Attempt(self._scratch / f"check-{[*self._results].index(check.name)}", seconds, self._stopping)
        try:
            check.function(attempt)
            result = {"status": "passed"}
        except (Failure, Skip) as verdict:
            result = {"status": "skipped" if isinstance(verdict, Skip) else "failed", "why": str(verdict)}
        except Exception as error:
            attempt.note(traceback.format_exc())
            result = {"status": "failed", "why": f"the check itself broke: {error!r}"}
        times = {"began_s": round(began, 1), "took_s": round(self._elapsed() - began, 1)}
        return result | times | {"facts": attempt.facts}, shortened(attempt.log)

    def _record(self, check, result, log=""):
        self._results[check.name] = result
        self._write()
        with (self._out / "logs.txt").open("a") as logs:
            print(f"===== {check.name}: {result['status']}\n{log}", file=logs)
        word = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}[result["status"]]
        remark = result.get("why") or result["facts"].get("summary")
        print(f"{self._elapsed():4.0f} s  {word:8}{check.name}{f': {remark}' if remark else ''}", flush=True)

    def _counts(self):
        statuses = [result["status"] for result in self._results.values()]
        return {status: statuses.count(status) for status in ("passed", "failed", "skipped")}

    def _write(self):
        report = self._header | self._counts() | {"took_s": round(self._elapsed(), 1), "checks": self._results}
        (draft := self._out / "results.json.new").write_text(json.dumps(report, indent=1) + "\n")
        draft.replace(self._out / "results.json")
