"""The options that several commands have."""

import re
from contextlib import suppress
from datetime import datetime

import click

from git_agentsync.adapters import ADAPTERS
from git_agentsync.util.clock import DAY_MS, get_time_ms

AGENT = click.Choice(list(ADAPTERS))
agent_option = click.option("-a", "--agent", type=AGENT, metavar="AGENT", help="Only this agent's sessions.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
everywhere_option = click.option("-g", "--global", "everywhere", is_flag=True, help="All projects on this machine.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


def duration(context: click.Context, parameter: click.Parameter, text: str) -> int:
    """Parse an age such as `90d` into milliseconds."""
    if not (match := re.fullmatch(r"(\d{1,6}) ?([hdwy])", text.strip())):
        raise click.BadParameter("give a number and h, d, w or y, such as 90d")
    return int(match[1]) * {"h": DAY_MS // 24, "d": DAY_MS, "w": 7 * DAY_MS, "y": 365 * DAY_MS}[match[2]]


def moment(context: click.Context, parameter: click.Parameter, text: str | None) -> int:
    """Parse an age or a date into epoch milliseconds, 0 if there is none."""
    if text is None:
        return 0
    with suppress(ValueError, OverflowError, OSError):
        return int(datetime.fromisoformat(text.strip()).timestamp() * 1000)
    with suppress(click.BadParameter):
        return get_time_ms() - duration(context, parameter, text)
    raise click.BadParameter("give an age such as 12h, 3d or 2w, or a date such as 2026-05-31")
