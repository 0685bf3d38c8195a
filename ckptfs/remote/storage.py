"""How a volume wants its objects stored, and which cloud each of those wishes is meant for.

A volume can have remotes in several clouds, and one cloud's key or class means nothing to another.
"""

from typing import NamedTuple

GCS_CLASSES = ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE")
AZURE_CLASSES = ("HOT", "COOL", "COLD")
"""Azure's own Archive is offline."""


class Storage(NamedTuple):
    encryption: str | None = None
    kms_key: str | None = None
    storage_class: str | None = None
    doubt: str | None = None
    """Why it may want something else, if its settings cannot be read."""

    def for_scheme(self, scheme: str) -> "Storage":
        """Leave out what is meant for another cloud. Azure takes no key, so nothing is in doubt there."""
        encrypts = scheme == scheme_of_key(self.kms_key)
        return Storage(
            self.encryption if encrypts else None,
            self.kms_key if encrypts else None,
            self.storage_class if scheme in _schemes_of_class(self.storage_class) else None,
            None if scheme == "az" else self.doubt,
        )


def scheme_of_key(kms_key: str | None) -> str:
    return "gs" if kms_key and kms_key.startswith("projects/") else "s3"


def _schemes_of_class(name: str | None) -> tuple[str, ...]:
    if name == "STANDARD":
        return ("s3", "gs")
    return ("gs",) if name in GCS_CLASSES else ("az",) if name in AZURE_CLASSES else ("s3",)
