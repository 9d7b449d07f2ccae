"""The built-in consumer, which calls a Python function for each message."""

# Names a private file with the broker's settings; the worker's user may not be able to read
# the config, and an environment ends up in crash dumps.
BROKER_VARIABLE = "AMQPMGR_BROKER"
EXIT_CANNOT_LOAD = 78  # EX_CONFIG
