"""Jobs save, resume, start warm, prune and die on one folder, in random order and at the same time. A model says what
each may have done; all else that was reported saved must load, with the values that it was given."""

import collections
import contextlib
import dataclasses
import itertools
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
from support import BUILD, COMMAND, run


@dataclasses.dataclass(frozen=True)
class Saved:
    number: int
    run: object
    is_prunable: bool


class Job:
    def __init__(self, folder, ranks=1, keep=0, background=False):
        config = "optimizer.type: 'Adam', train_micro_batch_size_per_gpu: 1, zero_optimization.stage: 2, "
        config += f"zerocast.checkpoint: {{keep: {keep}, background: {int(background)}}}"
        command = [COMMAND, "run", f"--ranks={ranks}", BUILD / "tests" / "saver", folder, config]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(command, process_group=0, **pipes)
        self.keep, self.run, self.steps, self.own, self.inherited = keep, object(), 0, set(), set()
        assert self.load("warm", "nothing") is None

    def tell(self, *words):
        print(*words, file=self.process.stdin)

    def answer(self):
        self.said = self.process.stdout.readline()
        verdict, steps, number, *_ = self.said.split() or ["no", 0, 0]
        self.steps = int(steps)
        return int(number) if verdict == "ok" else None

    def load(self, verb, tag):
        self.tell(verb, tag)
        return self.answer()

    def owns(self, saved):
        return saved.number in self.own or (saved.number in self.inherited and saved.run is self.run)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def end(self):
        self.kill()
        self.process.communicate()


class Trial:
    def __init__(self, folder, seed):
        self.folder, self.random, self.numbers = folder, random.Random(seed), itertools.count(1)
        self.jobs, self.reader, self.saved, self.seen = [], Job(folder), {}, collections.Counter()

    def start(self):
        choose = self.random.choice
        self.jobs.append(Job(self.folder, choose([1, 1, 2]), choose([0, 1, 2]), choose([False, True])))

    def load(self):
        job, verb = self.random.choice(self.jobs), self.random.choice(["resume", "resume", "warm"])
        tag, saved = self.random.choice([*self.saved.items()][-6:])
        time.sleep(0.003)  # what a resume inherits goes by the millisecond
        assert job.load(verb, tag) == saved.number
        time.sleep(0.003)
        if verb == "resume":
            job.run, job.inherited = saved.run, {its.number for its in self.saved.values()}
        self.seen[verb] += 1

    def copy(self):
        tag, saved = self.random.choice([*self.saved.items()])
        name = self.random.choice([f"copy{next(self.numbers)}", f"global_step{self.random.randrange(1000, 9999)}"])
        shutil.copytree(self.folder / tag, self.folder / name)
        self.saved[name] = dataclasses.replace(saved, is_prunable=False)
        self.seen["copy"] += 1

    def save(self):
        name, tries = self.random.choice([None, None, None, "best", f"named{next(self.numbers)}"]), {}
        for job in self.random.sample(self.jobs, self.random.randint(1, len(self.jobs))):
            tries[job] = name or f"global_step{job.steps + 1}", Saved(next(self.numbers), job.run, not name)
            job.tell("save", name or "-", tries[job][1].number)
        if victim := self.random.random() < 0.25 and self.random.choice([*tries]):
            time.sleep(self.random.uniform(0, 0.006))
            victim.kill()
        reported = [job for job in tries if job.answer()]
        if victim:
            self.jobs.remove(victim)
            victim.end()
            self.seen["kill"] += victim not in reported
        self.check(tries, reported, victim)

    def check(self, tries, reported, victim):
        tags = collections.Counter(tag for tag, _ in tries.values())
        now = {tag: self.reader.load("warm", tag) for tag in {*self.saved, *tags}}
        for job, (tag, new) in tries.items():
            job.own.add(new.number)
            assert job not in reported or now[tag] == new.number
            is_free = tag not in self.saved or job.owns(self.saved[tag])
            assert job in reported or job is victim or tags[tag] > 1 or not is_free, job.said
            self.seen["race"] += tags[tag] > 1 and is_free
            self.seen["refusal"] += not is_free and job not in reported
        for tag, old in [*self.saved.items()]:
            if now[tag] == old.number:
                continue
            owners = [job for job in tries if job.owns(old)]
            is_replaced = any(tries[job][1].number == now[tag] for job in owners)
            assert is_replaced or (old.is_prunable and any(job.keep for job in owners)), f"{tag} is lost"
            self.seen["replacement" if is_replaced else "pruning"] += 1
            del self.saved[tag]
        self.saved |= {tag: new for tag, new in tries.values() if now[tag] == new.number}

    def act(self):
        if len(self.jobs) < 3:
            self.start()
        else:
            self.random.choice([self.save] * 4 + ([self.load] * 3 + [self.copy]) * bool(self.saved))()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 21))])
def test_every_checkpoint_that_was_reported_saved_loads(tmp_path, seed):
    trial = Trial(tmp_path, seed)
    try:
        for _ in range(250):
            trial.act()
        trial.start()
        trial.jobs[-1].tell("save", "last", 1)
        assert trial.jobs[-1].answer()
    finally:
        for job in (trial.reader, *trial.jobs):
            job.end()
    assert {"resume", "warm", "copy", "race", "refusal", "replacement", "pruning"} <= set(+trial.seen)
    assert not [*tmp_path.rglob(".*")]
    assert "has not finished" not in run(COMMAND, "checkpoint", "verify", tmp_path).stdout
