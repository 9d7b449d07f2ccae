"""The Unix socket: its commands, its protocol, its server and its client."""
