"""What the user docs promise to programs, a fact to a line. Running this updates the stored lines."""

import enum
import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

import zerocast
from jobs import Jobs
from support import COMMAND, ROOT, run

STORED = ROOT / "tests" / "stored" / "surface.txt"
CHANGELOG = ROOT / "CHANGELOG.md"
FOR_DEVELOPERS = {"architecture.md", "contributing.md"}


def _without_parameter_names(declaration):
    return re.sub(r"(?<=[ *])\w+(?=[,)])(?!\)\()", "", declaration).replace(" ,", ",").replace(" )", ")")


def _members(body):
    """Of a struct, in order; a nested one counts as a member."""
    for statement in re.findall(r" ?(?:struct \{[^}]*\})?[^;]+", body):
        if "(" in statement or "{" in statement:
            yield statement.strip()
        elif statement.strip():
            kind, names = re.match(r"\s*((?:const )?\w+) (.*)", statement).groups()
            yield from (f"{kind} {name}" for name in names.split(", "))


def in_c():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include" / "zerocast.h").read_text(), flags=re.DOTALL)
    yield from (f"c {line}" for line in re.findall(r"#define ZC_MAX\w+ \d+", header))
    text = " ".join(re.sub(r"#.*", "", header).split())
    for declaration in re.findall(r"ZC_API ([^;]+)", text) + re.findall(r"typedef \w+ \(\*[^;]+", text):
        yield f"c {_without_parameter_names(declaration)}"
    yield from (f"c {value}" for value in re.findall(r"ZC_\w+ = \d+", text))
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\} \1;", text):
        members = [*_members(body)]
        yield from (f"c {name}, member {number:02}: {member}" for number, member in enumerate(members))
        if members[0] != "size_t size":
            yield f"c {name} has {len(members)} members, and cannot grow"


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [one.name for one in parameters if one.default is one.empty and not str(one).startswith("*")]
    yield f"python {name}({', '.join(required)})"
    for number, one in enumerate(parameters):
        if one.default is not one.empty:
            place = "keyword" if one.kind == one.KEYWORD_ONLY else f"parameter {number:02}"
            yield f"python {name}, {place}: {one.name}={one.default!r}"


def _is_inner_base(kind, base):
    """Engine is written as several classes, which users see as one."""
    return kind is zerocast.Engine and base.__module__.startswith("zerocast")


def _public(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from _public(f"{name}.{member}", getattr(value, member))
    elif not getattr(value, "__module__", "").startswith("zerocast"):
        yield f"python {name}"
    elif isinstance(value, enum.EnumMeta):
        yield from (f"python {name}.{member}" for member in value.__members__)
    elif not inspect.isclass(value):
        yield from _signature(name, value)
    elif value.__name__ != name.rpartition(".")[2]:
        yield f"python {name} is {value.__name__}"
    else:
        yield f"python {name}"
        made_by_users = not issubclass(value, zerocast.Engine | Exception)
        owners = [its for its in value.__mro__ if its is value or _is_inner_base(value, its)]
        for member, method in {key: its for owner in reversed(owners) for key, its in vars(owner).items()}.items():
            if inspect.isfunction(method) and (member[0] != "_" or (member == "__init__" and made_by_users)):
                yield from _signature(f"{name}.{member}", method)


def on_the_command_line():
    for command in re.findall(r"^  (\w+) ", run(COMMAND, "--help").stdout, re.MULTILINE):
        printed = run(COMMAND, command, "--help").stdout
        yield from (
            f"command {command} {flag}" for flag in re.findall(r"^  (--\S+(?: [A-Z=]+)?)", printed, re.MULTILINE)
        )
        yield from (f"command {words}" for words in re.findall(r"zerocast (checkpoint \w+ [A-Z ]+)", printed))


def in_configs():
    """From the manual's table, which another test holds to the code. A key that is refused is no promise."""
    page = (ROOT / "docs" / "config.md").read_text().partition("## Honoured")[2]
    for section in page.split("\n## "):
        for key, cells in re.findall(r"^\| `([^`]+)` \|(.*)\|$", section, re.MULTILINE) * (section[:7] != "Refused"):
            value, *rest = (cell.strip() for cell in cells.split(" | "))
            yield from (f"config {key}", f"config {key.partition('.')[0]}")  # and its section
            if len(rest) == 2 and rest[0]:
                yield f"config {key} defaults to {rest[0]}"
            if value.startswith("one of "):
                yield from (f"config {key} takes {choice}" for choice in value[7:].split(", "))


def _keys(name, value):
    yield name
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _keys(f"{name}.{key}", item)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _keys(name, value[0])


def of_a_running_job():
    import msgpack
    import zmq

    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        jobs, kinds = Jobs(Path(folder) / "log"), set()
        (job,), _ = jobs("--out", Path(folder) / "out")
        socket.rcvtimeo, socket.linger = 30_000, 0
        try:
            socket.connect(jobs.endpoint)
            socket.send(msgpack.packb([1, "subscribe"]))
            while "end" not in kinds:
                message = msgpack.unpackb(socket.recv())
                kinds.add(message["type"])
                if message["type"] != "notice":  # it comes only on a slow machine; a snapshot's ranks are `rank`s
                    yield from _keys(
                        f"monitor {message['type']}", message | {"ranks": None} if "ranks" in message else message
                    )
                if message["type"] == "rank" and {"rank", "step"} <= kinds and "stopped" not in kinds:
                    kinds.add("stopped")
                    job.terminate()
            job.communicate(timeout=30)
        finally:
            job.kill()
        for kind in ("start", "step"):
            yield from _keys(f"log {kind}", jobs.events(kind)[0])
    report = json.loads(subprocess.check_output([COMMAND, "plan", "--json"]))
    yield from _keys("plan --json", report | {"config": None, "origins": None})


def describe():
    """Every fact, whether the docs show it or not."""
    return {*in_c(), *_public("zerocast", zerocast), *on_the_command_line(), *in_configs(), *of_a_running_job()}


def _words(text):
    return re.findall(r"(?:--)?\w+(?:-\w+)*", text)


def names_in(line):
    """What a text must hold to name the fact, from the outermost name to the innermost."""
    kind, _, fact = line.partition(" ")
    if kind == "c":
        owner, _, member = re.split(r"(, member \d+: |$)", fact, maxsplit=1)
        name = re.search(r"(\w+)\)?\(", owner) or re.search(r"\b((?:zc|ZC)_\w+)", owner)
        return name[1], *re.findall(r"^.*?(\w+)(?:\)\(.*|\[\w+\])?$", member)
    if kind == "python":
        path = re.match(r"[\w.]+", fact)[0].split(".")[1:]
        # Programs write `engine.step` and `"optim_states"`, without the class.
        owners = [name for name in path[:-1] if not name.endswith(("Engine", "Enum"))]
        return *owners, *{path[-1]} - {"__init__"}, *re.findall(r": (\w+)=", fact)
    if kind == "command":
        return tuple(word for word in _words(fact) if not word.isupper())
    return tuple(_words(re.sub(r" defaults to .*| takes", "", line if kind == "plan" else fact)))


def _in_code(markdown):
    return {*_words(" ".join(re.findall(r"```.*?```|`.*?`", markdown, re.DOTALL)))}


def user_docs():
    """The names in each page's code, and in each example."""
    pages = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if page.name not in FOR_DEVELOPERS]
    examples = [path for path in (ROOT / "examples").iterdir() if path.is_file()]
    return [*(_in_code(page.read_text()) for page in pages), *({*_words(path.read_text())} for path in examples)]


def shown(facts, docs):
    """Those whose names all stand in one text. Flags and keys come from --help and the manual in the first place."""
    found = {line for line in facts if line.startswith(("command ", "config "))}
    calls = [line for line in facts if line.startswith("c ") and "(" in line]
    for words in docs:
        # A call shows the types that it takes, and `safe_` stands for all names that start so.
        words = words | {word for line in calls if names_in(line)[0] in words for word in _words(line) if "zc_" in word}
        stems = tuple(word for word in words if re.fullmatch(r"[a-z]+_", word))
        found |= {line for line in facts if all(name in words or name.startswith(stems) for name in names_in(line))}
    return found


def without_upgrade_step(lines, facts, changelog):
    """A step is an item or a paragraph with "Upgrade:". The name of something that is gone covers its parts."""
    steps = [_in_code(item) for item in re.split(r"\n(?=\n|[-*#])", changelog) if "Upgrade:" in item]
    living = {names[:end] for names in map(names_in, facts) for end in range(1, len(names) + 1)}

    def needed(names):
        return next((names[:end] for end in range(1, len(names)) if names[:end] not in living), names)

    return {line for line in lines if not any(step.issuperset(needed(names_in(line))) for step in steps)}


def ever_stored(root=ROOT):
    """In any commit that has a changelog."""
    path = STORED.relative_to(ROOT)
    commits = run("git", "log", "--full-history", "--format=%H", "--", path, cwd=root).stdout.split()
    return {
        line
        for commit in commits
        if run("git", "ls-tree", commit, CHANGELOG.name, cwd=root).stdout
        for line in run("git", "show", f"{commit}:{path}", cwd=root).stdout.splitlines()
    }


if __name__ == "__main__":
    facts = describe()
    kept = without_upgrade_step(STORED.read_text().splitlines(), facts, CHANGELOG.read_text())
    STORED.write_text("".join(f"{line}\n" for line in sorted(kept | shown(facts, user_docs()))))
