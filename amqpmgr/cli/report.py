"""`report`, for a child in any language."""

import os

import click

from amqpmgr.cli.common import config_option
from amqpmgr.comm.report import EVENTS, Report
from amqpmgr.comm.reporter import report_once
from amqpmgr.util.errors import UsageError


@click.command()
@click.argument("event", type=click.Choice(EVENTS, case_sensitive=False))
@click.argument("stats", metavar="[JSON]", default="")
@config_option
def report(event: str, stats: str) -> None:
    """From inside a consumer: tell the daemon how it is doing.

    It succeeds whether or not a daemon or server is there, and outside amqpmgr it does nothing.
    """
    try:
        parsed = Report.decode(os.fsencode(f"{event} {stats}"))
    except ValueError as error:
        raise UsageError(f"cannot send that report: {error}") from None
    if "AMQPMGR_ID" in os.environ:
        report_once(parsed)
    else:
        click.echo("amqpmgr did not start this process, so nobody hears the report", err=True)
