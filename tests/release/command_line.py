"""The commands, flags and arguments that the `ckptfs` program hands to click, hidden ones too."""

import json
import subprocess
import sys

from support.mounts import CKPTFS

PROGRAMS = ("ckptfs", "mount.fuse.ckptfs", "umount.fuse.ckptfs")
_DESCRIBE = """
def describe(command, *_, **__):
    context = click.Context(command, **command.context_settings)
    print(json.dumps(command.to_info_dict(context), default=str))

click.Command.main = describe
"""


def link(program, top):
    """The command under one of its names."""
    if not (path := top / program).exists():
        path.symlink_to(CKPTFS)
    return path


def run_after(code, program, *arguments, **options):
    """Run the program in a Python that has first run `code`."""
    start = "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    script = f"import click, json, runpy, sys\n{code}\n{start}"
    command = [sys.executable, "-P", "-c", script, program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def observe(top):
    for program in PROGRAMS:
        done = run_after(_DESCRIBE, link(program, top))
        assert done.returncode == 0, done.stderr
        yield from _of_command(program, json.loads(done.stdout))


def _of_command(name, command):
    arguments = [each for each in command["params"] if each["param_type_name"] == "argument"]
    options = [each for each in command["params"] if each["param_type_name"] == "option"]
    for fact in (*_of_arguments(arguments), *(fact for each in options for fact in _of_option(each))):
        yield name, fact
    if not any(each["required"] for each in options):
        yield name, "needs no flag"
    for word, below in command.get("commands", {}).items():
        yield from _of_command(f"{name} {word}", below)


def _of_arguments(arguments):
    """A fact for each number that it takes, so that making one optional only adds."""
    for count in range(sum(each["required"] for each in arguments), len(arguments) + 1):
        yield f"takes {count} argument{'s' * (count != 1)}"
    for position, each in enumerate(arguments, 1):
        yield from (f"argument {position} may be {choice}" for choice in each["type"].get("choices", ()))
        if each["nargs"] == -1:
            yield f"argument {position} may be repeated"


def _of_option(option):
    for flag in (*option["opts"], *option["secondary_opts"]):
        yield flag if option["is_flag"] else f"{flag} VALUE"
        if option["multiple"]:
            yield f"{flag} VALUE, repeated"
