"""The middleware that records jobs and applies limits. It is imported only when needed."""
