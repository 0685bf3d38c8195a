"""The four verbs over a cloud's library. Each is one attempt; retry.py repeats it, body and all."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ckptfs.errors import CkptfsError
from ckptfs.remote import rotation
from ckptfs.remote.base import (
    Body,
    Buffer,
    NotFound,
    ObjectInfo,
    Parts,
    RemoteOptions,
    Upload,
    already_exists,
    check_key,
    check_range,
    holds,
)
from ckptfs.remote.clouds.errors import explain_fault, explain_network
from ckptfs.remote.clouds.service import Kind, NotThat, Service
from ckptfs.remote.http.listing import Lister, Page
from ckptfs.remote.http.sender import Sender
from ckptfs.remote.http.urls import bucket_and_prefix


class CloudRemote:
    def __init__(
        self, spec: RemoteOptions, service: Service, *, timeout: float, cancel: threading.Event
    ) -> None:
        self.url = spec.url
        self._spec, self._service = spec, service
        self._prefix = bucket_and_prefix(spec.url)[1]
        self._sender = Sender(spec, timeout, cancel)
        self._lister = Lister(self.url, self._page, skips=service.can_start_after)

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        check_key(key)
        parts, storage = Parts.of(data), self._spec.storage_for(key)
        upload = partial(self._service.upload, self._prefix + key, parts, storage, exclusive=exclusive)
        with self._translated("write", key, expecting=Kind.TAKEN if exclusive else None):
            self._sender.upload(upload, key, len(parts))
            return
        if not holds(self, key, parts):
            raise already_exists(f"{self.url}/{key}")

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        check_key(key)
        name, data = self._prefix + key, b""
        if length != 0 and offset >= 0:
            with self._translated("read", key, expecting=Kind.NO_RANGE):
                data = self._sender.download(
                    partial(self._service.download, name, offset, length), key, length
                )
                if len(data) == length or (length is None and not offset):
                    return data
        with self._translated("read", key):  # A short answer is damage only if the object is that short.
            size = self._sender.send(partial(self._service.size, name))
            check_range(f"{self.url}/{key}", size, offset, length)
            if len(data) != (size - offset if length is None else length):
                raise NotThat
        return data

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        if start_after <= prefix or start_after.startswith(prefix):
            yield from self._lister.list(prefix, start_after)

    def delete(self, key: str) -> None:
        check_key(key)
        with suppress(NotFound), self._translated("delete", key):
            self._sender.send(partial(self._service.delete, self._prefix + key))

    def begin(self, key: str, size: int) -> Upload:
        check_key(key)
        request = partial(self._write, key)
        start = partial(self._service.begin, self._prefix + key, size, self._spec.storage_for(key))
        return _Watched(request(start), request)

    def drop_unfinished(self, keys: Collection[str]) -> None:
        """Do nothing, since the services drop such parts themselves."""

    def _write(self, key: str, request: Callable[[], Any]) -> Any:
        with self._translated("write", key, expecting=Kind.TAKEN):
            return self._sender.send(request)
        raise already_exists(f"{self.url}/{key}")

    def _page(self, prefix: str, start_after: str, token: str) -> Page:
        start = self._prefix
        with self._translated("list", prefix):
            found, following = self._sender.send(
                partial(self._service.page, start + prefix, start_after and start + start_after, token)
            )
        files = (each for each in found if not each.key.endswith("/"))  # consoles make "folders" of objects
        return Page([each._replace(key=each.key.removeprefix(start)) for each in files], following)

    @contextmanager
    def _translated(self, verb: str, key: str, expecting: Kind | None = None) -> Iterator[None]:
        """Raise an error of ours for any other, but suppress the fault that the caller is `expecting`."""
        try:
            yield
        except CkptfsError:
            raise
        except Exception as error:
            where = f"{self.url}/{key}".rstrip("/")
            what = f"Cannot {verb} {where}"
            # Not chained: a library's text can quote credentials, and tracebacks reach the log.
            if not (fault := self._service.fault_in(error)):
                raise explain_network(error, what) from None
            if fault.kind is expecting:
                return
            if fault.kind is Kind.BAD_CREDENTIALS or (fault.kind is Kind.DENIED and verb != "delete"):
                self._service.forget_credentials()
            raise explain_fault(fault, what, where, rotating=rotation.may_be_rotating(self._spec)) from None
        rotation.note_accepted(self._spec)


class _Watched:
    """A service's upload, each of whose calls goes through `request`."""

    def __init__(self, inner: Upload, request: Callable[[Callable[[], None]], None]) -> None:
        self._inner, self._request, self.in_order = inner, request, inner.in_order

    def send(self, number: int, offset: int, data: Buffer) -> None:
        self._request(partial(self._inner.send, number, offset, data))

    def finish(self) -> None:
        self._request(self._inner.finish)

    def abandon(self) -> None:
        self._request(self._inner.abandon)
