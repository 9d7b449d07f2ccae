"""`web`: the console alone, and the ways into it."""

import click

from amqpmgr.cli.common import config_option, config_path, require_linux
from amqpmgr.config.loader import load, load_web
from amqpmgr.config.locations import load_common
from amqpmgr.control.web_files import WebFiles
from amqpmgr.util.errors import Error, NoDaemonError


@click.command()
@click.option("--link", is_flag=True, help="Only print the sign-in link of the running console.")
@click.option("--read-only", is_flag=True, help="With --link: one that can change nothing.")
@click.option("--hash-password", is_flag=True, help="Ask for a password, and print its hash.")
@config_option
def web(link: bool, read_only: bool, hash_password: bool) -> None:
    """Run the web console alone, or print its sign-in link.

    `start` runs the console too. Alone, it stays up without a daemon, and can start one.
    """
    from amqpmgr.web.credentials import Credentials, hashed

    if hash_password:
        click.echo(hashed(click.prompt("Password", hide_input=True, err=True)))
        return
    require_linux()
    state_dir = load_common(path := config_path()).state_dir
    web_files = WebFiles(state_dir)
    if link or read_only:
        if not (announcement := web_files.announcement()):
            raise NoDaemonError("the console is not running; try: amqpmgr start, or amqpmgr web")
        if not announcement.url:
            raise Error("\n".join(announcement.warnings) or "[web] is not enabled")
        click.echo(Credentials(load_web(path), state_dir).link(announcement.url, read_only))
        return
    if pid := web_files.holder():
        raise Error(f"the console is already running, as pid {pid}; try: amqpmgr web --link")
    from amqpmgr.web.serve import serve

    config = load(path)
    _create_state_dir(state_dir)
    serve(config, on_listening=lambda link: click.echo(f"console: {link}"))


def _create_state_dir(path: str) -> None:
    from amqpmgr.dispatcher.state_dir import StateDir

    StateDir(path).create()
