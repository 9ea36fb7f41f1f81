"""Kilo, which has OpenCode's commands and server."""

from functools import partial

from tests.real.lab.bench import MODULES
from tests.real.lab.drivers import opencode

KILO = MODULES / "@kilocode/cli-linux-x64/bin/kilo"

respond = opencode.respond
chat, listed, serving = (partial(each, program=KILO) for each in (opencode.chat, opencode.listed, opencode.serving))
