"""The connections of both clouds' libraries, which send through `requests`."""

import re
from typing import Any, TypeVar

from requests import PreparedRequest, Response, Session
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPSConnection
from urllib3.util import create_urllib3_context

from ckptfs.remote.clouds.service import NotThat
from ckptfs.remote.http.watch import WatchedConnection
from ckptfs.remote.s3.tls import economize
from ckptfs.remote.window import MOST

S = TypeVar("S", bound=Session)

_FIRST_BYTE = re.compile(r"bytes[ =](\d+)-")


class Transport(HTTPAdapter):
    """A pool of watched connections, large enough for a full window and its hedges.

    With `preload` it reads each body itself in one piece, for a library that would join many small ones.
    """

    def __init__(self, *, preload: bool) -> None:
        self._preload, self._context = preload, create_urllib3_context()
        economize(self._context)
        super().__init__(pool_maxsize=2 * MOST)

    def carrying(self, session: S) -> S:
        session.mount("http://", self)
        session.mount("https://", self)
        session.auth = lambda request: request  # Or a default in ~/.netrc would replace the credentials.
        return session

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=self._context, **options)
        self.poolmanager.pool_classes_by_scheme = _POOLS

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, ssl_context=self._context, **options)
        if not proxy.lower().startswith("socks"):  # That has connections of its own.
            manager.pool_classes_by_scheme = _POOLS
        return manager

    def send(self, request: PreparedRequest, *arguments: Any, **options: Any) -> Response:
        response = super().send(request, *arguments, **options)
        asked = request.headers.get("x-ms-range") or request.headers.get("Range")
        if response.ok and _first_byte(asked) != _first_byte(response.headers.get("Content-Range")):
            response.close()
            raise NotThat  # The bytes of another range would be taken for damage.
        if self._preload:
            response._content, response._content_consumed = response.raw.read(), True
        return response


def _first_byte(header: str | bytes | None) -> int:
    return int(found[1]) if isinstance(header, str) and (found := _FIRST_BYTE.match(header)) else 0


class _SecureConnection(WatchedConnection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = WatchedConnection


class _SecurePool(HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


_POOLS = {"http": _Pool, "https": _SecurePool}
