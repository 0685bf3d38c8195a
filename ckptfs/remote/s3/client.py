"""Makes the botocore client for a remote."""

import os
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from botocore.config import Config
from botocore.loaders import Loader, create_loader
from botocore.session import Session

from ckptfs.errors import UsageError
from ckptfs.remote.base import RemoteOptions
from ckptfs.remote.s3.connections import watch_connections
from ckptfs.remote.s3.credentials import Renewable
from ckptfs.remote.s3.options import URLS
from ckptfs.remote.s3.tls import economize
from ckptfs.remote.window import MOST

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONNECTIONS = 2 * MOST


def new_session(spec: RemoteOptions, timeout: float) -> Session:
    """Make a session that has yet to read ~/.aws. Its clients, such as one for STS, never retry."""
    session = Session(profile=spec.profile)
    session.register_component("data_loader", _loader())
    if region := spec.region or _region_variable(session, spec):
        session.set_config_variable("region", region)
    session.set_default_client_config(
        Config(
            connect_timeout=min(timeout, 20),
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": 1},
        )
    )
    return session


def connect(spec: RemoteOptions, timeout: float, credentials: Renewable) -> "S3Client":
    options: Any = {"payload_signing_enabled": False}
    if spec.addressing:
        options["addressing_style"] = spec.addressing
    config = Config(
        max_pool_connections=CONNECTIONS,
        tcp_keepalive=True,
        parameter_validation=False,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3=options,
    )
    session = new_session(spec, timeout)
    session.register_component("credential_provider", credentials)
    try:
        client: Any = session.create_client("s3", endpoint_url=spec.endpoint or None, config=config)
    except ValueError:
        raise UsageError(
            f"Cannot open {spec.url}: the endpoint or the region is malformed. "
            "AWS_ENDPOINT_URL takes a URL such as https://s3.example.com:9000."
        ) from None
    URLS.check_endpoint(client.meta.endpoint_url)
    watch_connections(client)
    economize(client._endpoint.http_session._manager.connection_pool_kw["ssl_context"])
    return cast("S3Client", client)


def _region_variable(session: Session, spec: RemoteOptions) -> str | None:
    """Return AWS_REGION, which botocore ignores, unless the remote's own profile has a region.

    That profile may be for another provider.
    """
    if spec.profile and session.get_scoped_config().get("region"):
        return None
    return os.environ.get("AWS_REGION")


@cache
def _loader() -> Loader:
    """Return the shared loader of S3's description, which is most of the cost of making a client."""
    return create_loader()
