"""Decide which paths are checkpoints, and what their files show, with pure functions of listings.

What is particular to a framework is in `frameworks`, which says how to add one.
"""

from collections.abc import Sequence

from ckptfs_lifecycle.layouts import contents, inspection, locator, names, pointer_files
from ckptfs_lifecycle.layouts.custom import Custom, Description
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS
from ckptfs_lifecycle.layouts.model import Case, Found, Has, Inspection, Listing, Node, Pointer

__all__ = ["Found", "Has", "Inspection", "Layouts", "Listing", "Node", "Pointer"]

# Under ZeRO stage 3 the model states are placeholders, and the weights are in the optimizer's shards.
_NO_WEIGHTS = names.words("zero_pp_rank|rng_state|random_states|scheduler|scaler|tokenizer|spiece")
_SHARD_FORMATS = [layout.shards for layout in reversed(LAYOUTS) if layout.shards]


class Layouts:
    """All layouts. The user's own take precedence over the built-in ones."""

    pointers = staticmethod(pointer_files.pointers)
    is_pointer_name = staticmethod(pointer_files.is_pointer_name)
    pointer_text = staticmethod(pointer_files.pointer_text)
    pointer_kind = staticmethod(pointer_files.pointer_kind)
    expected_pointer = staticmethod(pointer_files.expected_pointer)

    def __init__(self, custom: Sequence[Description] = ()) -> None:
        self._custom = [Custom(description) for description in custom]

    def locate(self, path: str, is_dir: bool, has: Has) -> Found | None:
        """Return the outermost checkpoint that is or contains `path`.

        This sees only names, so the caller must discard a result that is itself a symbolic link.
        """
        parts = path.split("/") if path else []
        for depth, name in enumerate(parts, 1):
            run, directory = "/".join(parts[: depth - 1]), is_dir or depth < len(parts)
            if own := self._locate_custom(run, name, directory):
                return own[1]
            if directory:
                if found := locator.directory(run, name, has):
                    return found
            elif found := locator.file(run, name, has):
                return found
        return None

    def described(self, path: str, is_dir: bool) -> Found | None:
        """Return the checkpoint at `path` as one of the user's layouts describes it, if one does."""
        run, _, name = path.rpartition("/")
        return own[1] if (own := self._locate_custom(run, name, is_dir)) else None

    def inspect(self, found: Found, listing: Listing) -> Inspection:
        """Say what the checkpoint's own files prove and lack, and read its step and metrics."""
        files = _files(listing)
        own = self._locate_custom(found.run, contents.base(found.path), "" not in files)
        return inspection.inspect(Case(found, files, _SHARD_FORMATS), own[0] if own else None)

    def optimizer_files(self, found: Found, listing: Listing) -> list[str]:
        """Return the files that hold only optimizer state, if the weights load without them."""
        files = _files(listing)
        if any(layout.name == found.layout and not layout.optimizer_is_removable for layout in LAYOUTS):
            return []
        dropped = {name for name in files if contents.is_optimizer(name) and contents.may_be_state(name)}
        weights = [name for name in files.keys() - dropped if _holds_weights(name, files[name])]
        return sorted(dropped) if weights else []

    def _locate_custom(self, run: str, name: str, is_dir: bool) -> tuple[Custom, Found] | None:
        return next(((one, found) for one in self._custom if (found := one.locate(run, name, is_dir))), None)


def _files(listing: Listing) -> Listing:
    return {name: node for name, node in listing.items() if node.kind in ("file", "link")}


def _holds_weights(name: str, node: Node) -> bool:
    return contents.is_payload(name, node) and not _NO_WEIGHTS.search(name)
