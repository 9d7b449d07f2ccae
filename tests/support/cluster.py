"""A RabbitMQ cluster on loopback. Its nodes find each other through one epmd."""

from contextlib import ExitStack, contextmanager

from amqpmgr.demo.servers import HOST, PrivateServer, RabbitMQ


class _Epmd(PrivateServer):
    def _launch(self):
        self._run(["/usr/bin/env", "epmd", "-address", HOST, "-port", self.port])


class _ClusterNode(RabbitMQ):
    def __init__(self, folder, epmd, earlier):
        super().__init__(folder)
        self._epmd_port = epmd.port
        (cookie := folder / ".erlang.cookie").write_text(f"cookie{epmd.port}")
        cookie.chmod(0o400)
        self._extra_config = "cluster_formation.peer_discovery_backend = classic_config\n"
        for number, node in enumerate([*earlier, self], 1):
            name = node._environment["RABBITMQ_NODENAME"]
            self._extra_config += f"cluster_formation.classic_config.nodes.{number} = {name}\n"

    def _run(self, argv, environment=None):
        if not argv[0].endswith("epmd"):
            super()._run(argv, environment)


@contextmanager
def rabbitmq_cluster(folder, size):
    with ExitStack() as stack:
        epmd, nodes = stack.enter_context(_Epmd(folder / "epmd")), []
        for number in range(size):
            nodes.append(stack.enter_context(_ClusterNode(folder / f"node{number}", epmd, nodes)))
        yield nodes
