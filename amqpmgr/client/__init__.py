"""The public classes with which an application publishes messages and tasks."""
