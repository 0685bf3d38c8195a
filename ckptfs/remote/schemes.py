"""The kinds of remote, by the scheme of their URLs.

To add one, write a module (or a subpackage, like s3/) with a class that has the verbs of `Bucket` and a
subclass of `Scheme` that checks its URLs and opens it, and list that subclass below. Both interfaces are in
base.py. Import a cloud's client inside `Scheme.open` and under `IMPORTING`, so that other commands do not
wait for it. A store whose library sends through `requests` needs only a `Service`, as in clouds/.
`open_remote` adds retries and the bandwidth limit. Then add the remote to tests/remote/test_contract.py.
"""

from ckptfs.remote.base import Scheme
from ckptfs.remote.clouds.schemes import AzureScheme, GcsScheme
from ckptfs.remote.directory import DirectoryScheme
from ckptfs.remote.s3.scheme import S3Scheme

SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        S3Scheme(),
        GcsScheme(),
        AzureScheme(),
        DirectoryScheme(),
    )
}
