"""Fuzz one parser with atheris: `pip install atheris; python -m tests.fuzz TARGET -max_total_time=60`.

The options are libFuzzer's. An input that fails is saved in the current folder, and given as an argument is run again.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["git_agentsync"]):
    from tests.fuzz.targets import TARGETS, check

program, target, *options = sys.argv if sys.argv[1:] else [*sys.argv, ""]
if target not in TARGETS:
    sys.exit(f"name one of these targets: {', '.join(TARGETS)}")
if all(option.startswith("-") for option in options):
    options.append(tempfile.mkdtemp(prefix=f"fuzz-{target}-"))
    for number, sample in enumerate(TARGETS[target][1]):
        Path(options[-1], str(number)).write_bytes(sample)
atheris.Setup([program, *options], partial(check, target))
atheris.Fuzz()
