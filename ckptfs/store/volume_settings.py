"""Brings a store's copy of the volume's settings up to date with a remote."""

from ckptfs.catalog import volume_settings
from ckptfs.errors import Damaged, KeyRefused, Unreachable, UsageError
from ckptfs.repository.keys import settings_key
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store


def fetch_settings(store: Store, repository: Repository) -> bool:
    """Read the newest readable revision, and note a later one that is not. Say whether one was new."""
    catalog = store.catalog
    before = volume_settings.known(catalog)
    for number in reversed(repository.settings_numbers(before.number)):
        try:
            revision = repository.read_settings(settings_key(number))
            if revision.volume != catalog.volume_id():
                raise Damaged(f"Those in {repository.url} are another volume's.")
        except (Damaged, UsageError) as error:
            if isinstance(error, Unreachable | KeyRefused):
                raise
            volume_settings.note_unreadable(catalog, number, _cause(error))
        else:
            volume_settings.note(catalog, revision)
            break
    store.refresh_settings()
    return volume_settings.known(catalog).number != before.number


def _cause(error: Exception) -> str:
    """Drop the advice to repair, since no copy is left to repair from."""
    return str(error).partition(" Run `ckptfs verify")[0]


def require_current_policy(store: Store, *, always: bool = False) -> None:
    """Refuse to delete by a policy of the volume unless the primary shows that it still stands.

    Unless told to ask `always`, this sends no request for a volume that is known to have no policy.
    """
    store.refresh_settings()
    if always or store.volume_settings.retention:
        fetch_settings(store, primary(store, retry_timeout=SHORT_RETRY_TIMEOUT))
    store.require_settings()


def require_known_encryption(store: Store) -> None:
    """Refuse to start writing if the primary would be sent nothing, so that no job runs without a backup."""
    spec = store.remote_specs()[0]
    if "kms_key" in spec.scheme.options and not (spec.encryption or spec.kms_key):
        store.require_settings()
