"""Which of the listed settings are accepted: as keys of config.toml, as variables and as options in fstab.

Each fact is an example. `mount.fuse.ckptfs -f` checks all three sources and connects to nothing.
"""

import os
import subprocess
import tomllib
from collections import defaultdict
from functools import partial

import pytest
from release.command_line import link
from support.mounts import ckptfs

import ckptfs_api

VARIABLE = "the variable CKPTFS_KEY"
_VALID_FOR_NONE = "a | b"


def observe(top, listed):
    (top / "file").touch()
    ckptfs("import", "--store", top / "volume", top / "file")
    check = partial(_is_accepted, link("mount.fuse.ckptfs", top), top / "store")
    (top / "store").mkdir()
    for subject, unknown in (("config.toml", "nonsense = 1"), ("fstab", "nonsense")):
        assert not check(subject, [unknown]), f"{subject} takes any key, so accepting one shows nothing"
    for (subject, _), facts in _batches(listed).items():
        accepted = facts if check(subject, facts) else [fact for fact in facts if check(subject, [fact])]
        yield from ((subject, f) for f in accepted if subject != VARIABLE or _is_read(top / "volume", f))


def _batches(listed):
    """As few as there can be with no key twice in one."""
    batches, seen = defaultdict(list), defaultdict(int)
    for subject, fact in sorted(listed):
        key = subject, fact if subject.startswith("[[") else fact.partition("=")[0].strip()
        batches[subject, seen[key]].append(fact)
        seen[key] += 1
    return batches


def _variable(fact):
    ((key, value),) = tomllib.loads(fact).items()
    return f"CKPTFS_{key.upper()}", str(value)


def _option(fact):
    return "=".join(map(str, *tomllib.loads(fact).items())) if " = " in fact else fact


def _is_accepted(helper, store, subject, facts):
    config, env, options = "", {}, ""
    if subject == "config.toml":
        config = "\n".join(facts)
    elif subject == VARIABLE:
        env = dict(map(_variable, facts))
    elif subject == "fstab":
        options = ",".join(map(_option, facts))
    else:
        config = f"{subject.strip('[]')} = [{', '.join(facts)}]"
    (store / "config.toml").write_text(config)
    command = [helper, store, store.with_name("mnt"), "-f", "-o", options]
    return subprocess.run(command, env=os.environ | env, capture_output=True, timeout=120).returncode == 0


def _is_read(store, fact):
    """A variable that nothing reads is accepted too, so it must also be refused with a wrong value."""
    name, _ = _variable(fact)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, _VALID_FOR_NONE)
        try:
            ckptfs_api.open_volume(store=store)
        except ckptfs_api.UsageError as error:
            return name in str(error)
    return False
