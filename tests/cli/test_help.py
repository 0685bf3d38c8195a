"""Help, the version, and completion."""

import re
import shlex
import subprocess
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.mounts import CKPTFS, ckptfs

from ckptfs.config import retention
from ckptfs.config.settings import Settings
from ckptfs.errors import UsageError
from ckptfs_cli.main import cli


def examples(*words):
    """The words after `ckptfs` in each example that the help prints."""
    shown = CliRunner().invoke(cli, [*words, "--help"], terminal_width=60)
    assert shown.exit_code == 0, shown.output
    text = shown.output.partition("Example:")[2].partition("\n\n")[0]
    return [shlex.split(found) for found in re.findall(r"\bckptfs ([^\n)>|;&]*)", text)]


@pytest.mark.parametrize("name", sorted(cli.commands))
def test_every_command_has_an_example_that_it_accepts(name):
    own = [words[1:] for words in examples(name) if words[0] == name]
    assert own, f"`ckptfs {name} --help` has no example"
    for arguments in own:
        cli.commands[name].make_context(name, arguments)  # It parses, and runs nothing.


def test_the_program_has_an_example_and_a_version():
    ((name, *arguments),) = examples()
    cli.commands[name].make_context(name, arguments)
    assert ckptfs("--version").stdout.split()[-1] == metadata.version("ckptfs")


def test_commands_are_grouped_by_task():
    shown = CliRunner().invoke(cli, ["--help"], terminal_width=80).output.partition("\nSave:\n")[2]
    assert sorted(re.findall(r"^  (\w+) ", shown, re.MULTILINE)) == sorted(cli.commands)
    assert "..." not in shown and re.search(r"Go back:\n  rollback ", shown)


def test_own_options_come_before_the_general_ones():
    groups = [name for name, command in cli.commands.items() if hasattr(command, "commands")]
    commands = [[name] for name in cli.commands.keys() - {*groups, "completion"}]
    commands += [
        [name, word] for name in groups for word in cli.commands[name].commands if word != "generate"
    ]
    for words in commands:
        own, _, general = (
            CliRunner().invoke(cli, [*words, "--help"]).output.partition("\nGeneral settings:\n")
        )
        assert "\nOptions:\n" in own
        assert re.findall(r"^  (--\S+)", general, re.M) == ["--store", "--remote", "--config", "--key-file"]


@pytest.mark.parametrize("name", ["run", "mount", "prune", "plan"])
def test_retention_rules_have_a_section_of_their_own(name):
    shown = CliRunner().invoke(cli, [name, "--help"]).output.partition("\nRetention rules:\n")[2]
    flags = re.findall(r"^  --(\S+)", shown.partition("\n\n")[0], re.M)
    assert {flag.replace("-", "_") for flag in flags} == retention.PARSERS.keys() - {"path"}


def test_an_empty_timeout_is_wrong_usage():
    error = CliRunner().invoke(cli, ["sync", "--timeout", ""]).exception
    assert isinstance(error, UsageError) and "--timeout: '' is not a duration" in str(error)


def test_the_manual_names_every_command_and_setting():
    def named_in(page):
        lines = (Path(__file__).parents[2] / "docs/reference" / page).read_text().splitlines()
        return {
            name
            for line in lines
            if line.startswith("|")
            for name in re.findall(r"`(\w+)", line.split("|")[1])
        }

    settings = {field.name for field in fields(Settings) if field.metadata}
    assert set(cli.commands) <= named_in("commands.md")
    assert settings | set(retention.PARSERS) <= named_in("configuration.md")


def test_an_example_is_not_wrapped():
    assert examples("prune")[0][-2:] == ["--keep-daily", "7"]


def test_bash_completes_commands_options_and_paths():
    script = """
        eval "$(ckptfs completion bash)"
        compopt() { COMPREPLY=("$2"); }
        try() {
            COMP_WORDS=(ckptfs "$@") COMP_CWORD=$# COMPREPLY=()
            _ckptfs_completion ckptfs
            echo "${COMPREPLY[*]}"
        }
        try doc; try prune --keep-w; try restore run7 ./; try ls --store /
    """
    path = f"{Path(CKPTFS).parent}:/usr/bin:/bin"
    done = subprocess.run(
        ["bash", "-c", script], env={"PATH": path}, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.splitlines() == ["doctor", "--keep-within --keep-weekly", "default", "default"], done
