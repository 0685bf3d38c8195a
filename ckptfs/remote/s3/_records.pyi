def attach(connection_type: type, library: str | None, /) -> bool:
    """Find OpenSSL through the ssl module's file. Say whether `read_into` can be used with this Python."""

def read_into(connection: object, buffer: memoryview, /) -> int:
    """Read until the buffer is full, or a read would fail or wait on a socket with a timeout."""
