"""Supervisor's XML-RPC interface, for supervisorctl and deploy scripts."""
