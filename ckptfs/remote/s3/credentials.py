"""Credentials that can change under a process that runs for weeks.

botocore reads ~/.aws once, and renews only credentials that came with an expiry. Here the whole chain is
consulted again after a refusal, and whatever goes wrong in it becomes an error of ours.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from botocore import exceptions as boto
from botocore.credentials import Credentials, ReadOnlyCredentials
from botocore.session import Session

from ckptfs.remote.s3.errors import CredentialsFailed

REFRESH_SECONDS = 0.5
"""The chain is consulted at most this often, however many threads are refused."""

_asking = ContextVar("asking", default=False)
# botocore logs a failed renewal with a traceback, which can quote a secret. The caller reports ours.
logging.getLogger("botocore.credentials").addFilter(lambda _: not _asking.get())


class Renewable(Credentials):
    """Stands in for a session's credentials and their provider. It looks for them when asked to sign."""

    def __init__(self, new_session: Callable[[], Session]) -> None:
        super().__init__("", "")
        self._new_session = new_session
        self._found: Credentials | Exception = boto.NoCredentialsError()
        self._stale = True
        self._next_refresh = 0.0
        self._lock = threading.Lock()

    def load_credentials(self) -> Credentials:
        return self

    def invalidate(self) -> None:
        self._stale = True

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        asking = _asking.set(True)
        try:
            found = self._current()
            if isinstance(found, Exception):
                raise CredentialsFailed(found)
            try:
                return found.get_frozen_credentials()
            except Exception as error:  # A provider may raise anything, such as a helper's JSONDecodeError.
                self.invalidate()
                raise CredentialsFailed(error) from None
        finally:
            _asking.reset(asking)

    def _current(self) -> Credentials | Exception:
        with self._lock:
            if self._stale and time.monotonic() >= self._next_refresh:
                try:
                    found = self._new_session().get_credentials()
                    if found is None:
                        raise boto.NoCredentialsError
                    self._found, self.method, self._stale = found, found.method, False
                except Exception as error:
                    self._found = error
                self._next_refresh = time.monotonic() + REFRESH_SECONDS
            return self._found
