"""What all the routes of one web process share."""

from aiohttp import web

from amqpmgr.config.model import Config
from amqpmgr.control.web_files import WebFiles
from amqpmgr.web.credentials import Credentials
from amqpmgr.web.daemon import Daemon
from amqpmgr.web.health import Health
from amqpmgr.web.history import History
from amqpmgr.web.live import Live
from amqpmgr.web.throttle import Throttle


class Site:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.files = WebFiles(config.common.state_dir)
        self.daemon = Daemon(config)
        self.credentials = Credentials(config)
        self.throttle = Throttle()
        self.live = Live(self.daemon)
        self.health = Health(self.daemon)
        self.history = History(self.files.history, self.daemon)


SITE = web.AppKey("site", Site)
