"""The commands on messages, jobs and the broker. The daemon runs them, or else the CLI does."""
