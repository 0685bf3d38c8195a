"""Makes botocore's connections watched ones."""

from typing import IO, Any

from botocore import awsrequest

from ckptfs.remote.http.watch import WatchedConnection


def watch_connections(client: Any) -> None:
    """Make a client use the connection classes below. botocore has no option for that."""
    client._endpoint.http_session._pool_classes_by_scheme.update(http=_Pool, https=_SecurePool)


class _Connection(WatchedConnection, awsrequest.AWSHTTPConnection):  # type: ignore[misc]
    def _consume_headers(self, fp: IO[bytes]) -> None:
        """Skip the headers of a `100 Continue`. botocore's version hangs if the connection ends there."""
        while fp.readline().strip():
            pass


class _SecureConnection(_Connection, awsrequest.AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _Pool(awsrequest.AWSHTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(awsrequest.AWSHTTPSConnectionPool):
    ConnectionCls = _SecureConnection
