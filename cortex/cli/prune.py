"""Defines `cortex prune`."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import click

from cortex.cli.options import cache_dir_option, exit_on_error, option, parsed_by, state_dir_option
from cortex.config.options import CACHE_DAYS, cache_folder, state_folder
from cortex.lib.errors import NotInStorage
from cortex.lib.log import escape
from cortex.lib.storage import urls
from cortex.lib.storage.expiry import DAY
from cortex.lib.wording import format_size
from cortex.tools.prune import Removal, find_removals


def _days(given: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}d?", given):
        raise ValueError(f"expected a number of days, such as 30, got {given!r}")
    return int(given.removesuffix("d"))


@click.command()
@click.argument("places", nargs=-1, metavar="[PLACE]...")
@click.option(
    "--older-than",
    help=f"Remove only what has gone unused for so many days. Default: {CACHE_DAYS}.",
    default=str(CACHE_DAYS),
    callback=parsed_by(_days),
    metavar="DAYS",
)
@click.option(
    "--keep",
    help="How many of each API's newest pushes stay, however old they are. Default: 5.",
    type=click.IntRange(2, 100_000),
    default=5,
    metavar="N",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("-y", "--yes", is_flag=True, help="Remove it without asking.")
@cache_dir_option
@state_dir_option
@option("--job-state", "CORTEX_JOB_STATE", "One more PLACE.", metavar="DIR_OR_S3")
def prune(places: tuple[str, ...], older_than: int, **flags: Any) -> None:
    """Show, and then remove, unused downloads and installs, ended jobs' state and old pushes.

    It always looks in --cache-dir and --state-dir. A PLACE is an s3:// prefix that `cortex push`
    has written to, or a folder or prefix with the state of jobs, such as jobs.state. Results stay,
    and so does whatever a running process uses.
    """
    with exit_on_error():
        given = [urls.resolve(os.getcwd(), x) for x in (*places, flags["job_state"]) if x]
        for place in given:
            if not (urls.is_remote(place) or os.path.isdir(place)):
                raise NotInStorage(f"there is no folder {place}; check the path")
        folders = cache_folder(flags["cache_dir"]), state_folder(flags["state_dir"])
        find = partial(
            find_removals, *folders, given, time.time() - older_than * DAY, flags["keep"]
        )
        if not (found := find()):
            click.echo(f"Nothing has gone unused for {older_than} days; see --older-than.")
            return
        for each in found:
            days = max(int((time.time() - each.used_at) / DAY), 0)
            size = format_size(each.size)
            click.echo(escape(f"{each.kind:<8}  {size:>9}  {days:>4} days  {each.place}"))
        if flags["dry_run"] or not (flags["yes"] or _is_confirmed(found)):
            click.echo(f"Nothing was removed; --yes removes {_total(found)}.")
            return
        if not flags["yes"]:  # Some may have come into use while the question waited.
            shown = {each.place for each in found}
            found = [each for each in find() if each.place in shown]
        click.echo(f"Removed {_total([each for each in found if each.remove()])}.")


def _is_confirmed(found: Sequence[Removal]) -> bool:
    with suppress(click.Abort):
        return click.confirm(f"Remove {_total(found)}?")
    click.echo()
    return False


def _total(removals: Sequence[Removal]) -> str:
    count = len(removals)
    return f"{count} item{'s' * (count != 1)}, {format_size(sum(each.size for each in removals))}"
