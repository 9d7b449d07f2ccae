"""Finds what would keep a config from running, for `amqpmgr check` and `start`."""
