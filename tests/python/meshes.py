"""Runs cases of ranks/on_mesh.py, many in one job."""

import json
import sys

from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS


def run_cases(ranks, folder, cases, environment=ENVIRONMENT):
    """The facts of each case; of one that did not end, what the job has printed."""
    launcher = [COMMAND, "run", f"--ranks={ranks}", "--replace-deepspeed", "--", sys.executable]
    done = run(*launcher, RANKS / "on_mesh.py", folder, *cases, env=environment, status=None, timeout=1800)
    found = {
        its["case"]: its
        for its in (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"case"'))
    }
    return {case: found.get(case, done.stderr) for case in cases}


def assert_matches(facts):
    assert isinstance(facts, dict), facts
    assert all(error <= 1e-4 for error in facts["errors"].values()), facts
    assert (facts["share"] < 1) == ("tensor=" in facts["case"] or "expert=" in facts["case"]), (
        "a rank holds only its slices"
    )
