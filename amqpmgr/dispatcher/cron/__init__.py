"""Publishes each [cron:NAME] on time."""
