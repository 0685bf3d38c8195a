"""Turns what botocore raises into one sentence, and decides what is worth another try.

A server's own text is left out where it could quote a key id or a signature.
"""

import http.client
import os
from contextlib import suppress

import urllib3.exceptions
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from botocore.session import Session

from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.remote.base import Denied, FixedCredentials, NoCredentials, not_found
from ckptfs.remote.http.watch import TooSlow


class CredentialsFailed(Exception):
    """No request was sent, because the source of credentials raised `cause`."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


FAULTS = (
    CredentialsFailed,
    boto.BotoCoreError,
    boto.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
)

_TRANSIENT = {
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
    "IDPCommunicationError",
    "RequestLimitExceeded",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "KMS.ThrottlingException",
    "XAmzContentChecksumMismatch",
}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_WRONG = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
_ADVICE = {
    "AuthorizationHeaderMalformed": "Check the access key, and AWS_REGION or this remote's region.",
    "InvalidObjectState": "The object was archived; restore it, and exempt this prefix from archiving.",
    "InvalidStorageClass": "Choose a storage_class that this server has.",
    "PathStyleRequestNotAllowed": 'Set addressing = "virtual" for this remote.',
    "PermanentRedirect": "Set AWS_REGION, or this remote's region, to the bucket's region.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
_CHECK_SETTINGS = "Check the AWS_* variables and the files in ~/.aws."
_SET_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile."
_RENEW_VARIABLES = "Renew the AWS_* variables and start again. A profile can be renewed while ckptfs runs."


def status_of(error: boto.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def code_of(error: boto.ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or str(status_of(error))


def blames_credentials(error: Exception) -> bool:
    return isinstance(error, boto.ClientError) and code_of(error) in _EXPIRED | _WRONG


def explain(error: Exception, verb: str, where: str, *, fixed: bool, rotating: bool) -> CkptfsError:
    """Translate an error.

    `fixed` credentials come from the environment; `rotating` ones have worked before.
    """
    what = f"Cannot {verb} {where}"
    match error:
        case boto.ClientError() if code_of(error) in _EXPIRED:
            return _expired(f"{what}: the credentials have expired ({code_of(error)}).", fixed=fixed)
        case boto.ClientError() if code_of(error) in _WRONG:
            cause = f"{what}: the credentials are wrong or have expired ({code_of(error)})."
            return (NoCredentials if rotating and not fixed else Denied)(f"{cause} {_SET_CREDENTIALS}")
        case boto.ClientError():
            return _explain_answer(code_of(error), status_of(error), what, where)
        case CredentialsFailed() | boto.ProfileNotFound() | boto.ConfigParseError():
            source = error.cause if isinstance(error, CredentialsFailed) else error
            found = _explain_source(source, what, fixed=fixed)
            # A file that is being rewritten in place is incomplete for a moment.
            return NoCredentials(str(found)) if rotating and type(found) is UsageError else found
        case TooSlow():
            return error.explained(what)
        case boto.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return UsageError(f"{what}: the server's certificate is not trusted. Set AWS_CA_BUNDLE.")
        case boto.HTTPClientError() if "Invalid header value" in str(error):
            return UsageError(f"{what}: a credential or an option has a line break in it. Remove that.")
        case boto.ConnectionError() | boto.HTTPClientError() | boto.IncompleteReadError():
            pass
        case boto.BotoCoreError():
            return UsageError(f"{what}: {type(error).__name__}. {_CHECK_SETTINGS}")
    return Unreachable(f"{what}: {_network_cause(error)}. Check the network and the endpoint.")


def _expired(cause: str, *, fixed: bool) -> NoCredentials:
    return FixedCredentials(f"{cause} {_RENEW_VARIABLES}") if fixed else NoCredentials(f"{cause} Renew them.")


def _explain_source(error: Exception, what: str, *, fixed: bool) -> CkptfsError:
    match error:
        case boto.NoCredentialsError():
            return NoCredentials(f"{what}: no credentials were found. {_SET_CREDENTIALS}")
        case boto.PartialCredentialsError():
            return UsageError(f"{what}: no credentials were found. {_SET_CREDENTIALS}")
        case boto.ProfileNotFound():
            # Beside other profiles the name is mistyped. With none, the file may be yet to be written.
            kind = UsageError if _is_mistyped(error.kwargs["profile"]) else NoCredentials
            return kind(f"{what}: the AWS profile is not defined. Check its name and ~/.aws/config.")
        case boto.ClientError():
            cause = f"{what}: {error.operation_name} answers {code_of(error)} when asked for credentials."
            if _is_transient(code_of(error), status_of(error)) or code_of(error) in _EXPIRED:
                return NoCredentials(f"{cause} Try again later.")
            return UsageError(f"{cause} Check the role and who may assume it.")
        case RuntimeError() if "expired" in str(error):
            return _expired(f"{what}: the credentials have expired.", fixed=fixed)
        case ValueError() | TypeError() if os.environ.get("AWS_CREDENTIAL_EXPIRATION"):
            return UsageError(f"{what}: AWS_CREDENTIAL_EXPIRATION is not a time with a zone. Correct it.")
        case boto.CredentialRetrievalError() | boto.ConnectionError() | boto.HTTPClientError():
            pass
        case boto.BotoCoreError():
            return UsageError(f"{what}: {type(error).__name__}. {_CHECK_SETTINGS}")
    return NoCredentials(f"{what}: the source of credentials failed. Check the profile or the role.")


def _is_mistyped(profile: str) -> bool:
    """Say whether there are only other profiles. The file may have appeared since `profile` was sought."""
    with suppress(boto.ConfigParseError):
        profiles = Session().available_profiles
        return bool(profiles) and profile not in profiles
    return False


def _is_transient(code: str, status: int) -> bool:
    return code in _TRANSIENT or status in (408, 409, 429) or (status >= 500 and status != 501)


def _explain_answer(code: str, status: int, what: str, where: str) -> CkptfsError:
    if code == "NoSuchKey":
        return not_found(where)
    if code == "NoSuchBucket":
        return UsageError(
            f"{what}: the bucket does not exist. Create it, or check its name and the endpoint."
        )
    if _is_transient(code, status):
        return Unreachable(f"{what}: the server answers {code}. Try again when it has recovered.")
    if status == 404:  # A gateway whose route is gone for a moment says this of every object.
        return Unreachable(
            f"{what}: the server answers {code}, and not NoSuchKey. Check the endpoint and any proxy."
        )
    if code in _ADVICE:
        return UsageError(f"{what}: the server answers {code}. {_ADVICE[code]}")
    if status in (401, 403, 405) or code == "ObjectLocked":
        return Denied(f"{what}: the server denies it ({code}). Check the bucket's policy and Object Lock.")
    return UsageError(f"{what}: the server answers {code}. Check the endpoint and this remote's options.")


def _network_cause(error: Exception) -> str:
    if isinstance(error, boto.ConnectTimeoutError | boto.ReadTimeoutError | TimeoutError):
        return "the server does not answer in time"
    if isinstance(error, boto.SSLError):
        return "the TLS connection failed"
    if isinstance(error, boto.ConnectionError):
        return "there is no connection to the server"
    return "the connection broke"
