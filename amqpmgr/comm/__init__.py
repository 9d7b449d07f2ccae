"""Reports from children to the dispatcher."""
