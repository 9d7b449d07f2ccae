"""The private parts of amqpmgr that these tests need."""

from typing import get_args, get_overloads

from amqpmgr import App, Client
from amqpmgr.cli.app import app as command_line
from amqpmgr.config.alert import Alert
from amqpmgr.config.cron import Cron
from amqpmgr.config.keys import declared
from amqpmgr.config.loader import SECTIONS, load
from amqpmgr.config.program import Program
from amqpmgr.config.queue import Queue
from amqpmgr.config.supervisor.http_servers import HttpServer
from amqpmgr.config.supervisor.sections import Group, Naming, Supervisord
from amqpmgr.demo.servers import Beanstalkd, RabbitMQ, RedisServer, free_port

__all__ = ["Beanstalkd", "RabbitMQ", "RedisServer", "command_line", "free_port"]


def _keywords(method):
    """The names that `**options: Unpack[...]` stands for."""
    (options,) = get_args(method.__annotations__["options"])
    return list(options.__annotations__)


KEYWORD_OPTIONS = {
    "App.task": _keywords(get_overloads(App.task)[-1]),
    "Client.publish": _keywords(Client.publish),
}

_SECTIONS = SECTIONS | {
    "consumer": Program,
    "queue": Queue,
    "alert": Alert,
    "cron": Cron,
    "supervisord": Supervisord,
    "program": Naming,
    "group": Group,
    "inet_http_server": HttpServer,
}


def config_keys():
    """Gives the section, the spelling and the default of every key."""
    for section, settings in _SECTIONS.items():
        for key in declared(settings):
            for spelling in key.spellings:
                yield section, spelling, key.default


def fingerprints(config):
    """By process. Asking a daemon would make it connect to the servers that the config names."""
    return {launch.name: launch.fingerprint for launch in load(str(config)).launches()}
