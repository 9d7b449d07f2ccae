"""Keeps the daemon's own files off each other, and off the config."""

import os

from amqpmgr.config.findings import Findings, Place
from amqpmgr.config.includes import Files
from amqpmgr.config.sections import Common, Pipe


def refuse_collisions(common: Common, pipe: Pipe, config_files: Files, findings: Findings) -> None:
    owners = dict.fromkeys(config_files.seen, "a config file")
    places = {**common.places, **pipe.places}
    paths = {key: getattr(common, key) for key in ("pidfile", "unix", "process_file")}
    paths |= {"pipe_file": pipe.pipe_file, "access_log": common.access_log}
    if common.error_log != common.access_log:
        paths["error_log"] = common.error_log
    # Defaults first, so that the mistake is laid at the line that made it.
    for key in sorted(paths, key=lambda key: key in places):
        real = os.path.realpath(paths[key])
        if config_files.would_include(paths[key]):
            owners.setdefault(real, "among the files of [include]")
        if real in owners and not real.startswith(("/dev/", "/proc/")):
            findings.mistake(
                places.get(key, Place(paths[key])), f"{key}: {paths[key]} is also {owners[real]}"
            )
        owners[real] = f"the path of {key}"
