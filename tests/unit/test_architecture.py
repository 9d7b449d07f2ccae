"""The rules of docs/architecture.md that neither import-linter nor ruff can hold."""

import ast
from collections import defaultdict

from tests.support.instance import ROOT

MODULES = {
    str(path.relative_to(ROOT / "amqpmgr")): ast.parse(path.read_text())
    for path in (ROOT / "amqpmgr").rglob("*.py")
}


def nodes(kind):
    return [
        (name, n) for name, tree in MODULES.items() for n in ast.walk(tree) if isinstance(n, kind)
    ]


def test_only_the_repository_writes_a_job():
    writers = {
        name
        for name, node in nodes(ast.Attribute)
        if node.attr in ("put", "put_many") and ast.unparse(node.value).endswith("store")
    }
    assert writers == {"jobs/repository.py"}


def test_only_brokers_use_a_channel_of_pika():
    users = {
        name
        for name, node in nodes(ast.Attribute)
        if node.attr == "raw" and "channel" in ast.unparse(node.value)
    }
    assert {name.rpartition("/")[0] for name in users} == {"brokers/rabbitmq"}


def test_no_class_name_means_two_things():
    homes = defaultdict(list)
    for name, node in nodes(ast.ClassDef):
        homes[node.name].append(name)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
