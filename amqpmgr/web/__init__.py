"""The console and the HTTP API. They run in their own process, as a client of the socket."""
