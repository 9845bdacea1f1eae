"""Prints the versions of the stand-in and its usual company, and then what `zerocast doctor` finds.

Other flags, such as --device and --ranks, are the doctor's.
"""

import argparse
import platform
import subprocess
import sys
from importlib import metadata

from .commands import refusals, refuse_real_deepspeed, zerocast

LIBRARIES = ("transformers", "accelerate", "peft", "trl", "lightning")


def main() -> None:
    parser = argparse.ArgumentParser("ds_report", description=__doc__)
    parser.add_argument("--hide_operator_status", action="store_true", help="leaves out the line on operators")
    parser.add_argument("--hide_errors_and_warnings", action="store_true", help="leaves out problems and warnings")
    flags, others = parser.parse_known_args()
    with refusals(parser.prog):
        refuse_real_deepspeed()
        doctor = zerocast("doctor", *others)
    facts = {"deepspeed": f"{metadata.version('deepspeed')}, which is Zerocast's stand-in"}
    if not flags.hide_operator_status:
        facts["operators"] = "built in; nothing compiles at run time"
    facts["Python"] = f"{platform.python_version()} ({sys.executable})"
    facts |= {name: found.version for name in LIBRARIES for found in [*metadata.distributions(name=name)][:1]}
    for subject, fact in facts.items():
        print(f"{subject:15}{fact}", flush=True)
    hidden = ("problem:", "warning:") if flags.hide_errors_and_warnings else ()
    with subprocess.Popen(doctor, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout or ():
            if not line.startswith(hidden):
                print(line, end="", flush=True)
    sys.exit(process.returncode if process.returncode >= 0 else 1)
