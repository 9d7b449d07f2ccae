"""Messages, their options, serializers and headers. Nothing here does any I/O."""
