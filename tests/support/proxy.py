"""A proxy in front of an S3 bucket that logs requests and makes the link slow or faulty.

with fault_proxy(bucket) as proxy:      # give proxy.env to the program under test
    proxy.delay = 0.03                  # seconds a request
    proxy.bandwidth = 50e6              # bytes a second in each direction, over all connections
    proxy.inject(503, times=2, method="PUT", key="packs/")
    with proxy.outage(): ...
    keys = Credentials(proxy, path)     # give keys.env instead; then keys.expire() and keys.renew()
"""

import os
import random
import secrets
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.s3 import REGION

# A fault is one of these, an HTTP status, a pair of status and S3 error code, a page (bytes) or a Gate;
# or a function that is given the server's status, headers and body, and returns them changed.
DROP = "drop"  # hang up; the server sees nothing
LOSE_REPLY = "lose reply"  # the server acts; the client hears nothing
CUT_BODY = "cut body"  # hang up halfway through the reply's body
FLIP_UPLOAD = "flip upload"  # change one byte on the way to the server
FLIP_DOWNLOAD = "flip download"
TRICKLE_HEADERS = "trickle headers"  # send the whole reply at four bytes a second
TRICKLE_BODY = "trickle body"
TRICKLE_UPLOAD = "trickle upload"  # take the request's body at that rate
PASSING_FAULTS = (500, 503, DROP, LOSE_REPLY, CUT_BODY)

_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 501: "NotImplemented", 503: "SlowDown"}
_HOP_HEADERS = {"connection", "transfer-encoding", "content-length"}
_BLOCK = 256 << 10


@dataclass
class Request:
    method: str
    key: str  # relative to the bucket's url; empty for a listing
    query: str
    headers: dict  # by lower-case name
    uploaded: int = 0
    downloaded: int = 0
    status: int | None = None
    fault: object = None

    @property
    def access_key(self):
        return self.headers.get("authorization", "").partition("Credential=")[2].partition("/")[0]


@dataclass
class Gate:
    """A fault that holds a whole request back from the server, as if its sender had been paused."""

    reached: threading.Event = field(default_factory=threading.Event)
    opened: threading.Event = field(default_factory=threading.Event)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket = bucket
        self.url = bucket.url
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.env = bucket.env | {"AWS_ENDPOINT_URL": self.endpoint}
        self.requests = []
        self.down = False
        self.delay = 0.0
        self.bandwidth = None
        self.hidden_headers = set()  # lower-case names to leave out of replies
        self.refused_keys = {}  # the fault for each access key; heal() leaves them refused
        self.issued_keys = set()  # access keys that stand for the server's own
        self._rules = []
        self._gates = []
        self._free_at = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()

    def inject(self, fault, times=1, method=None, key="", when=lambda request: True):
        """Apply `fault` to the next `times` requests with that method whose key starts with `key`."""

        def rule(request):
            nonlocal times
            if (
                times > 0
                and method in (None, request.method)
                and request.key.startswith(key)
                and when(request)
            ):
                times -= 1
                return fault
            return None

        self._rules.append(rule)
        if isinstance(fault, Gate):
            self._gates.append(fault)
        return fault

    def inject_at_random(self, rate, seed=0, faults=PASSING_FAULTS):
        chance = random.Random(seed)
        self._rules.append(lambda request: chance.choice(faults) if chance.random() < rate else None)

    def heal(self):
        """End every fault."""
        self.down = False
        self._rules = []
        for gate in self._gates:
            gate.opened.set()

    @contextmanager
    def outage(self):
        self.down = True
        try:
            yield
        finally:
            self.down = False

    def seen(self, method=None, key=""):
        return [each for each in self.requests if method in (None, each.method) and each.key.startswith(key)]

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            faults = (rule(request) for rule in self._rules)
            refusal = self.refused_keys.get(request.access_key)
            request.fault = DROP if self.down else refusal or next(filter(None, faults), None)

    def pace(self, direction, size):
        if bandwidth := self.bandwidth:
            with self._lock:
                now = time.monotonic()
                # A little credit makes up for oversleeping.
                self._free_at[direction] = max(self._free_at[direction], now - 0.02) + size / bandwidth
                wait = self._free_at[direction] - now
            time.sleep(max(wait, 0))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError | HTTPException):  # clients get killed on purpose
            super().handle_error(request, client_address)


class Credentials:
    """A credentials file with temporary keys, which the proxy takes until they expire."""

    def __init__(self, proxy, path):
        self.proxy, self.path = proxy, path
        self.env = proxy.env | {
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_SHARED_CREDENTIALS_FILE": str(path),
        }
        self.renew()

    def renew(self):
        """Replace the file with one that has new keys."""
        self.key = f"ASIA{secrets.token_hex(8)}"
        self.proxy.issued_keys.add(self.key)
        draft = self.path.with_suffix(".new")
        draft.write_text(
            f"[default]\naws_access_key_id={self.key}\naws_secret_access_key=hunter2\n"
            f"aws_session_token={secrets.token_hex(8)}\n"
        )
        os.replace(draft, self.path)

    def expire(self, refusal=(400, "ExpiredToken")):
        """Refuse every key that has been in the file."""
        self.proxy.refused_keys |= dict.fromkeys(self.proxy.issued_keys, refusal)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = HTTPConnection(urlsplit(self.server.bucket.endpoint).netloc, timeout=120)
        try:
            super().handle()
        finally:
            self.upstream.close()

    def serve(self):
        proxy, target = self.server, urlsplit(self.path)
        key = unquote(target.path).removeprefix(f"/{proxy.bucket.name}").lstrip("/")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, key.removeprefix(f"{proxy.bucket.prefix}/"), target.query, headers)
        proxy.admit(request)
        fault = request.fault
        if fault == DROP:
            self.hang_up()
        time.sleep(proxy.delay)
        while fault == TRICKLE_UPLOAD and self.rfile.read(1):
            self.dawdle()
        blocks = self.receive(request)
        if fault:
            blocks = list(blocks)
        if isinstance(fault, Gate):
            fault.reached.set()
            fault.opened.wait()
        if fault == FLIP_UPLOAD and blocks:
            blocks[len(blocks) // 2][0] ^= 1
        answer = _made_up(fault) if isinstance(fault, int | tuple | bytes) else self.forward(request, blocks)
        if callable(fault):
            status, headers, data = fault(answer[0], dict(answer[1]), answer[3])
            answer = status, headers.items(), len(data), data
        request.status = answer[0]
        if fault == LOSE_REPLY:
            self.hang_up()
        self.reply(request, *answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def receive(self, request):
        while left := int(request.headers.get("content-length", 0)) - request.uploaded:
            block = bytearray(min(left, _BLOCK))
            if self.rfile.readinto(block) < len(block) or self.server.down:
                self.hang_up()
            request.uploaded += len(block)
            self.server.pace("up", len(block))
            yield block

    def forward(self, request, blocks):
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        if request.access_key in self.server.issued_keys:
            headers = self.signed_again(headers)
        self.upstream.request(self.command, self.path, None, headers)
        for block in blocks:
            with suppress(ConnectionError):  # the server may refuse a body before it has read it
                self.upstream.send(block)
        answer = self.upstream.getresponse()
        data = answer.read()
        if answer.status >= 400:
            self.upstream.close()
        length = answer.getheader("content-length", 0) if self.command == "HEAD" else len(data)
        return answer.status, answer.getheaders(), length, data

    def signed_again(self, headers):
        from botocore import auth, awsrequest, credentials

        server = self.server.bucket.server
        kept = {k: v for k, v in headers.items() if k not in ("authorization", "x-amz-security-token")}
        request = awsrequest.AWSRequest(self.command, self.server.endpoint + self.path, kept)
        signer = auth.S3SigV4Auth(credentials.Credentials(server.access_key, server.secret_key), "s3", REGION)
        signer.payload = lambda _: headers["x-amz-content-sha256"]
        signer._should_sha256_sign_payload = lambda _: True
        signer.add_auth(request)
        return dict(request.headers)

    def reply(self, request, status, headers, length, data):
        if request.fault == TRICKLE_HEADERS:
            self.trickle(b"HTTP/1.1 200 OK\r\nX-Padding: " + b"x" * 60_000)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS | self.server.hidden_headers:
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if request.fault == TRICKLE_BODY:
            self.trickle(data)
            return
        if request.fault == FLIP_DOWNLOAD and data:
            data = bytearray(data)
            data[len(data) // 2] ^= 1
        view = memoryview(data)[: len(data) // 2 if request.fault == CUT_BODY else None]
        for start in range(0, len(view) if self.command != "HEAD" else 0, _BLOCK):
            block = view[start : start + _BLOCK]
            self.server.pace("down", len(block))
            if self.server.down:
                self.hang_up()
            request.downloaded += len(block)
            self.wfile.write(block)
        if len(view) < len(data):
            self.hang_up()

    def trickle(self, data):
        for byte in data:
            self.wfile.write(bytes([byte]))
            self.dawdle()

    def dawdle(self):
        time.sleep(0.25)
        if self.server.down:
            self.hang_up()

    def hang_up(self):
        self.connection.shutdown(socket.SHUT_RDWR)
        raise ConnectionAbortedError

    def log_message(self, *args):
        pass


def _made_up(fault):
    if isinstance(fault, bytes):
        return 200, [], len(fault), fault
    status, code = fault if isinstance(fault, tuple) else (fault, _CODES.get(fault, "InternalError"))
    data = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
    return status, [("Content-Type", "application/xml"), ("x-ms-error-code", code)], len(data), data


@contextmanager
def fault_proxy(bucket, kind=Proxy):
    with kind(bucket) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield proxy
        finally:
            proxy.heal()
            proxy.down = True
            proxy.shutdown()
            thread.join()
