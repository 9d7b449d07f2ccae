"""The built-in consumer, which runs a Python function or a command for each message."""

# Names a private file with the broker's settings; the worker's user may not be able to read
# the config, and an environment ends up in crash dumps.
BROKER_VARIABLE = "AMQPMGR_BROKER"
SETTINGS_VARIABLE = "AMQPMGR_WORKER"  # JSON: its keys, its queues' definitions and a folder
EXIT_CANNOT_LOAD = 78  # EX_CONFIG
EXIT_HUNG = 75  # EX_TEMPFAIL
