"""The console and the HTTP API. It is a process of its own, and a client of the socket."""
