"""Serve /metrics, /healthz and /readyz. A request never waits for the remote or for the mount's worker."""

import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from prometheus_client import CollectorRegistry, MetricsHandler

from ckptfs.catalog.locks import Lock, is_held
from ckptfs.catalog.state import FENCED, FULL, MOUNT
from ckptfs.linux import mounttable
from ckptfs.store.store import Store

_MAX_CONNECTIONS = 32


def why_unhealthy(store: Store) -> str | None:
    """Say why the mount needs a restart. An outage is no reason, as a restart would only end the job."""
    try:
        return None if store.is_mounted and store.catalog.get(MOUNT) else "The mount is not up."
    except Exception as error:
        return f"The catalog cannot be read: {error}"


def why_unready(store: Store) -> str | None:
    """Say why a save that started now would fail or wait."""
    if reason := why_unhealthy(store):
        return reason
    mount = store.catalog.get(MOUNT)
    if (
        is_held(store.path, Lock.ENDING)
        if mount.get("plain")
        else not mounttable.ckptfs_at(Path(mount["directory"]))
    ):
        return "The mount has left its directory, and is draining."
    refusal: str | None = store.catalog.get(FENCED) or store.catalog.get(FULL)
    return refusal


class Endpoints(socketserver.ThreadingTCPServer):
    """The server. prometheus_client's `start_http_server` would accept any number of idle connections."""

    allow_reuse_address = daemon_threads = True

    def __init__(
        self, address: tuple[str, int], store: Store, metrics: Callable[[], CollectorRegistry | None]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.address, self.store, self.metrics = address, store, metrics
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def verify_request(self, *_: object) -> bool:
        """Limit the connections, so that idle clients cannot use up the descriptors that uploads need."""
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: object, client_address: object) -> None:
        try:
            _Handler(request, client_address, self)  # type: ignore[arg-type]
        except OSError:
            pass  # The client hung up.
        finally:
            self._slots.release()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(MetricsHandler):
    """prometheus_client's handler, with the health checks beside the metrics."""

    server: Endpoints
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if check := {"/healthz": why_unhealthy, "/readyz": why_unready}.get(path):
            reason = check(self.server.store)
            self._send(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason or "ok")
        elif path != "/metrics":
            self._send(HTTPStatus.NOT_FOUND, "Ask for /metrics, /healthz or /readyz.")
        elif (registry := self.server.metrics()) is None:
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, "The first figures are not in yet.")
        elif self.command == "HEAD":  # The library would send a body.
            self._send(HTTPStatus.OK, "")
        else:
            self.registry = registry
            super().do_GET()

    do_HEAD = do_GET

    def _send(self, code: HTTPStatus, line: str) -> None:
        self.send_response_only(code)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(f"{line}\n".encode(errors="replace"))
