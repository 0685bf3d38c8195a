"""A layout that the user described: a pattern for the name, files that must be there, and a marker."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.model import Case, Found, Lack, Layout


class Description(Protocol):
    """The shape of `ckptfs.config.settings.CustomLayout`."""

    @property
    def name(self) -> str: ...

    @property
    def pattern(self) -> str | re.Pattern[str]: ...

    @property
    def required(self) -> Sequence[str]: ...

    @property
    def marker(self) -> str | None: ...

    @property
    def path(self) -> str: ...


class Custom:
    def __init__(self, description: Description) -> None:
        self.name, self.marker = description.name, description.marker
        self._runs = posixpath.normpath(description.path.strip("/"))
        self._pattern = re.compile(description.pattern)
        self._required = [*description.required, *filter(None, [description.marker])]
        self.layout = Layout(self.name, expect=self.expect)

    def locate(self, run: str, name: str, is_dir: bool) -> Found | None:
        if (self._required and not is_dir) or not self._applies_in(run):
            return None
        final = name if self._pattern.fullmatch(name) or not is_dir else names.final_name(name)
        match = self._pattern.fullmatch(final)
        if match is None:
            return None
        series, step, *_ = names.parse(final)
        if re.fullmatch(r"[0-9]{1,18}", match.groupdict().get("step") or ""):
            step = int(match["step"])
            series = names.parse(f"{final[: match.start('step')]} step0 {final[match.end('step') :]}").series
            series = series.replace(" step* ", "*")
        return Found(f"{run}/{name}" if run else name, run, self.name, series, step, final != name)

    def _applies_in(self, run: str) -> bool:
        above, _, name = run.rpartition("/")
        own = (above if name == names.WEIGHTS_ONLY else run) or "."
        return own == self._runs or fnmatchcase(own, self._runs)

    def expect(self, case: Case) -> Iterator[Lack]:
        for glob in self._required:
            directory = f"{glob.rstrip('/')}/"
            if not any(fnmatchcase(name, glob) or name.startswith(directory) for name in case.files):
                yield Lack(f"{glob} is missing", is_commit=glob == self.marker)
