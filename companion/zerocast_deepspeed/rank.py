"""Gives a rank what differs from its neighbours, and then becomes its program: rank.py OPTIONS_AS_JSON WORD..."""

import json
import os
import signal
import sys


def _bind(cores: list[int], local_rank: int, ranks: int) -> None:
    allowed = os.sched_getaffinity(0)
    if missing := set(cores) - allowed:
        raise ValueError(f"--bind_core_list has core {min(missing)}, which this job may not use")
    cores = cores or sorted(allowed)
    if not (share := len(cores) // ranks):
        raise ValueError(f"--bind_cores_to_rank needs a core for each of {ranks} ranks, and has {len(cores)}")
    os.sched_setaffinity(0, cores[local_rank * share :][:share])
    os.environ["OMP_NUM_THREADS"] = str(share)


def _log_to(prefix: str) -> None:
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    log = os.open(f"{prefix}_rank{os.environ['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)


def main() -> None:
    options, words, local_rank = json.loads(sys.argv[1]), sys.argv[2:], int(os.environ["LOCAL_RANK"])
    if options["local_rank_at"]:
        words.insert(options["local_rank_at"], f"--local_rank={local_rank}")
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    terminal = os.dup(2)
    try:
        if options["cores"] is not None:
            _bind(options["cores"], local_rank, options["ranks"])
        if options["log"]:
            _log_to(options["log"])
        os.execvp(words[0], words)
    except (OSError, ValueError) as error:
        os.write(terminal, os.fsencode(f"deepspeed: cannot run {words[0]}: {error}\n"))
        sys.exit(2)


if __name__ == "__main__":
    main()
