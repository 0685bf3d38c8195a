"""The parts of the file system, put together for one store."""

from ckptfs.mount.vfs.cluster_rules import ClusterRules
from ckptfs.mount.vfs.files import Files
from ckptfs.mount.vfs.filler import Filler
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.read_only_names import ReadOnlyNames, View
from ckptfs.mount.vfs.rules import Hooks
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store


class FileSystem:
    def __init__(self, store: Store, hooks: Hooks, view: View | None = None) -> None:
        """A read-only mount has a `view`."""
        self.store, self.hooks = store, hooks
        self.node_rules = ClusterRules(store) if store.catalog.shared else NodeRules()
        parts = store.hot_files, self.node_rules, hooks
        self.names = ReadOnlyNames(*parts, view) if view else Names(*parts)
        filler = Filler(
            store.hot_files,
            self.node_rules,
            hooks,
            open_reader=lambda: open_reader(store, store.settings.read_timeout),
            recheck_after=lambda: store.settings.recheck_after,
        )
        self.files = Files(store.hot_files, self.node_rules, self.names, filler, hooks)
