"""The `amqpmgr` command: it parses, calls and prints."""


def main() -> None:
    from amqpmgr.cli.app import app

    app(prog_name="amqpmgr")
