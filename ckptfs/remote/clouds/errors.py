"""Turns a service's faults and the network's into one sentence, and decides what is worth another try."""

import socket
import ssl
from collections.abc import Iterator

from urllib3 import exceptions as urllib3_errors

from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.remote.base import Denied, FixedCredentials, NoCredentials, not_found
from ckptfs.remote.clouds.service import Fault, Kind
from ckptfs.remote.http.watch import TooSlow

_CHECK_NETWORK = "Check the network and the endpoint."


def explain_fault(fault: Fault, what: str, where: str, *, rotating: bool) -> CkptfsError:
    """Translate a service's fault. `rotating` credentials have worked before."""
    if fault.kind is Kind.MISSING:
        return not_found(where)
    errors: dict[Kind, type[CkptfsError]] = {
        Kind.NO_CREDENTIALS: NoCredentials,
        Kind.BAD_CREDENTIALS: NoCredentials if rotating else Denied,
        Kind.BAD_VARIABLES: FixedCredentials if rotating else Denied,
        Kind.DENIED: Denied,
        Kind.MISTAKE: UsageError,
    }
    return errors.get(fault.kind, Unreachable)(f"{what}: {fault.text}")


def explain_network(error: Exception, what: str) -> CkptfsError:
    """Translate any other error. A library may raise anything at an answer that it did not expect."""
    if isinstance(error, TooSlow):
        return error.explained(what)
    causes = list(_causes(error))

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if has(ssl.SSLCertVerificationError):
        return UsageError(f"{what}: the server's certificate is not trusted. Set REQUESTS_CA_BUNDLE.")
    if has(socket.gaierror):
        return Unreachable(f"{what}: the server's name is not known. {_CHECK_NETWORK}")
    if has(urllib3_errors.NewConnectionError):
        return Unreachable(f"{what}: there is no connection to the server. {_CHECK_NETWORK}")
    if has(TimeoutError):
        return Unreachable(f"{what}: the server does not answer in time. {_CHECK_NETWORK}")
    if has(ConnectionError, ssl.SSLError, urllib3_errors.HTTPError):
        return Unreachable(f"{what}: the connection broke. {_CHECK_NETWORK}")
    return Unreachable(
        f"{what}: the answer is not the one asked for ({type(error).__name__}). "
        "Check the endpoint and any proxy."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = getattr(error, "inner_exception", None) or error.__context__  # The first is Azure's.
