"""/metrics, /healthz and /readyz. A request never waits for the remote or for the mount's worker."""

import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from ckptfs.catalog.state import FENCED, FULL, MOUNT
from ckptfs.linux import mounttable
from ckptfs.store.store import Store
from ckptfs_lifecycle.monitor.metrics import CONTENT_TYPE

_MAX_CONNECTIONS = 32


def why_unhealthy(store: Store) -> str | None:
    """An outage is no reason: restarting the mount would end the job and mend nothing."""
    try:
        return None if store.is_mounted and store.catalog.get(MOUNT) else "The mount is not up."
    except Exception as error:
        return f"The catalog cannot be read: {error}"


def why_unready(store: Store) -> str | None:
    """Why a save that started now would fail or wait."""
    if reason := why_unhealthy(store):
        return reason
    if not mounttable.ckptfs_at(Path(store.catalog.get(MOUNT)["directory"])):
        return "The mount has left its directory, and is draining."
    refusal: str | None = store.catalog.get(FENCED) or store.catalog.get(FULL)
    return refusal


class Endpoints(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], store: Store, metrics: Callable[[], bytes | None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.address, self.store, self.metrics = address, store, metrics
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def verify_request(self, *_: object) -> bool:
        """Clients that say nothing must not use up the descriptors that publishing needs."""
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


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics" and (text := self.server.metrics()):
            self._send(HTTPStatus.OK, text, CONTENT_TYPE)
        elif path == "/metrics":
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, b"The first figures are not in yet.\n")
        elif check := {"/healthz": why_unhealthy, "/readyz": why_unready}.get(path):
            reason = check(self.server.store)
            code = HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK
            self._send(code, f"{reason or 'ok'}\n".encode(errors="replace"))
        else:
            self._send(HTTPStatus.NOT_FOUND, b"Ask for /metrics, /healthz or /readyz.\n")

    do_HEAD = do_GET

    def _send(self, code: HTTPStatus, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response_only(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
