"""The Unix socket: its protocol, its server and its client."""
