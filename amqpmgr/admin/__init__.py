"""Commands about messages and the broker. The daemon runs them, or the CLI if there is none."""

QUESTIONS = (
    "dead list",
    "queues list",
    "jobs list",
    "jobs show",
    "jobs stats",
    "broker health",
    "broker consumers",
    "broker connections",
    "broker policies",
)
CHANGES = (
    "publish",
    "cancel",
    "dead retry",
    "dead purge",
    "queues peek",  # it marks the messages as redelivered
    "queues move",
    "queues purge",
    "jobs revoke",
    "jobs retry",
    "broker close",
    "broker set-policy",
    "broker clear-policy",
    "broker mirror",
)
UNLOGGED = ("publish", "cancel", "queues peek")  # they would crowd out every other event
