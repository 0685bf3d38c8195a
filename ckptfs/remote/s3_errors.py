"""Turns what botocore raises into one sentence, and decides what is worth another try.

A server's own text is left out where it could quote a key id or a signature.
"""

import http.client

import urllib3.exceptions
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.remote.base import Denied, not_found

FAULTS = (
    boto.BotoCoreError,
    boto.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
)

_PASSING = {
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
    "SlowDown",
    "ThrottlingException",
    "KMS.ThrottlingException",
    "XAmzContentChecksumMismatch",
}
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_ADVICE = {
    "AuthorizationHeaderMalformed": "Check AWS_DEFAULT_REGION and the access key.",
    "InvalidObjectState": "The object was archived; restore it, and exempt this prefix from archiving.",
    "InvalidStorageClass": "Choose a storage_class that this server has.",
    "PermanentRedirect": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
_SET_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile."


def status_of(error: boto.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def code_of(error: boto.ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or str(status_of(error))


def explain(error: Exception, verb: str, where: str) -> CkptfsError:
    what = f"Cannot {verb} {where}"
    match error:
        case boto.ClientError():
            return _explain_answer(code_of(error), status_of(error), what, where)
        case boto.NoCredentialsError() | boto.PartialCredentialsError():
            return UsageError(f"{what}: no credentials were found. {_SET_CREDENTIALS}")
        case boto.ProfileNotFound():
            return UsageError(f"{what}: the AWS profile is not defined. Check its name and ~/.aws/config.")
        case boto.CredentialRetrievalError():
            return Unreachable(f"{what}: the source of credentials failed. Check the profile or the role.")
        case boto.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return UsageError(f"{what}: the server's certificate is not trusted. Set AWS_CA_BUNDLE.")
        case boto.HTTPClientError() if "Invalid header value" in str(error):
            return UsageError(f"{what}: a credential or an option has a line break in it. Remove that.")
        case boto.ConnectionError() | boto.HTTPClientError() | boto.IncompleteReadError():
            pass
        case boto.BotoCoreError():
            kind = type(error).__name__
            return UsageError(f"{what}: {kind}. Check the AWS_* variables and the files in ~/.aws.")
    return Unreachable(f"{what}: {_network_cause(error)}. Check the network and the endpoint.")


def _explain_answer(code: str, status: int, what: str, where: str) -> CkptfsError:
    if code == "NoSuchKey":
        return not_found(where)
    if code == "NoSuchBucket":
        return UsageError(
            f"{what}: the bucket does not exist. Create it, or check its name and the endpoint."
        )
    if code in _BAD_CREDENTIALS:
        return Denied(f"{what}: the credentials are wrong or have expired ({code}). {_SET_CREDENTIALS}")
    if code in _PASSING or status in (408, 409, 429) or (status >= 500 and status != 501):
        return Unreachable(f"{what}: the server answers {code}. Try again when it has recovered.")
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
