"""The commands that act on processes."""

import click

from amqpmgr.cli import daemon
from amqpmgr.cli.common import (
    call,
    complete_target,
    config_option,
    json_option,
    show_processes,
    targets_argument,
)


@click.command()
@targets_argument(required=False)
@json_option
@config_option
@click.pass_context
def stop(context: click.Context, targets: tuple[str, ...], as_json: bool) -> None:
    """Stop processes, and wait until they are gone.

    With no TARGET it is the same as shutdown. To keep the daemon, use: stop all
    """
    if targets:
        show_processes(call("stop", targets=targets), as_json)
    else:
        context.invoke(daemon.shutdown, as_json=as_json)


@click.command()
@targets_argument(required=False)
@click.option(
    "--batch",
    type=click.IntRange(1),
    metavar="N",
    help="Replace N at a time. Default: a quarter of each pool, or 1 with overlap = false.",
)
@json_option
@config_option
def restart(targets: tuple[str, ...], batch: int | None, as_json: bool) -> None:
    """Replace processes with no gap; all of them by default.

    Each old process stops only once its replacement is ready. If the new code fails to start,
    the old processes go on serving and the command exits 1. Stopped processes are started.
    """
    progress = None if as_json else click.echo
    show_processes(call("restart", progress, targets=targets or ["all"], batch=batch), as_json)


@click.command()
@click.argument("target", shell_complete=complete_target)
@json_option
@config_option
def copy(target: str, as_json: bool) -> None:
    """Start one more process like TARGET, on the same queue."""
    show_processes(call("copy", targets=[target]), as_json)


@click.command()
@click.argument("program", shell_complete=complete_target)
@click.argument("count", metavar="N|auto")
@json_option
@config_option
def scale(program: str, count: str, as_json: bool) -> None:
    """Run N processes in each pool of a program.

    That also pins an autoscaled pool. It holds until `scale PROGRAM auto`, a new count in the
    config, or a full shutdown.
    """
    result = call("scale", program=program, count=count)
    show_processes(result, as_json)
    if not as_json:
        click.echo(f"{program}: {result['total']} in total")


@click.command()
@click.argument("sig")
@targets_argument(required=True)
@json_option
@config_option
def signal(sig: str, targets: tuple[str, ...], as_json: bool) -> None:
    """Send a signal, such as HUP or 10, to processes."""
    show_processes(call("signal", signal=sig, targets=targets), as_json)
