"""A node's way into a private catalog: its password, its URL, and what it may ask of the server."""

import base64
import hashlib
import hmac
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import psycopg
from psycopg import pq

from ckptfs.catalog.address import parse_address, unreachable
from ckptfs.catalog.postgres_upgrade import IN_USE

Connection = psycopg.Connection[Any]
DATABASE = "postgres"
CLOSING_LOCK = 1
"""An advisory lock that the host holds while it tries to close. The volume's locks have two numbers."""
_ITERATIONS = 4096


class Login(NamedTuple):
    user: str
    password: str

    @classmethod
    def new(cls) -> "Login":
        return cls(f"node_{secrets.token_hex(12)}", secrets.token_hex(32))

    @classmethod
    def in_url(cls, url: str) -> "Login":
        parameters, _ = parse_address(url)
        return cls(parameters["user"], parameters["password"])

    def verifier(self) -> str:
        """Return what the server needs to check the password (RFC 7677). It does not let anybody log in."""
        salt = secrets.token_bytes(16)
        salted = hashlib.pbkdf2_hmac("sha256", self.password.encode(), salt, _ITERATIONS)
        stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
        parts = salt, stored, hmac.digest(salted, b"Server Key", "sha256")
        return "SCRAM-SHA-256${}:{}${}:{}".format(_ITERATIONS, *(base64.b64encode(p).decode() for p in parts))

    def url(self, address: str, port: int) -> str:
        host = f"[{address}]" if ":" in address else address
        return f"postgresql://{self.user}:{self.password}@{host}:{port}/{DATABASE}"


def pinned(url: str, certificate: Path) -> str:
    """Return the URL with the options that accept only this certificate, whatever PG* variables say."""
    options = {
        "hostaddr": parse_address(url)[0]["host"],
        "sslmode": "verify-ca",
        "sslrootcert": bytes(certificate),
        "sslcert": bytes(certificate.with_suffix(".none")),
        "sslcrl": bytes(certificate.with_suffix(".none")),
        "gssencmode": "disable",
        "channel_binding": "require",
        "target_session_attrs": "any",
        "options": "-csearch_path=ckptfs",
        "connect_timeout": 5,
        "tcp_user_timeout": 10_000,
    }
    return f"{url}?{urlencode(options, quote_via=quote)}"


def connect(url: str) -> Connection:
    """Return a session. While it lasts, the server refuses no other."""
    try:
        with ExitStack() as undo:
            connection = undo.enter_context(psycopg.connect(url, autocommit=True))
            connection.execute(f"SELECT pg_advisory_xact_lock_shared({CLOSING_LOCK})")
            undo.pop_all()
        return connection
    except psycopg.Error as error:
        raise unreachable(parse_address(url)[1], error, "") from None


def answers(url: str) -> bool:
    """Say whether a server with the pinned certificate is there. It need not know the user."""
    return pq.PGconn.ping(url.encode()) == pq.Ping.OK


class User(NamedTuple):
    """A node that is a member, or still has a session."""

    name: str
    joined: int
    """It changes each time that the node joins."""
    host: str
    mounted: bool


def users(connection: Connection) -> list[User]:
    try:
        query = f"SELECT name, joined, host, mounted = 1 FROM nodes WHERE {IN_USE} ORDER BY host"
        return [User(*row) for row in connection.execute(query.encode())]
    except psycopg.errors.UndefinedTable:
        return []


def users_at(url: str) -> list[User]:
    with connect(url) as connection:
        try:
            return users(connection)
        except psycopg.Error as error:
            raise unreachable(parse_address(url)[1], error, "") from None
