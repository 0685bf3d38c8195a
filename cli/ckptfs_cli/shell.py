"""The completion command, and the checking and completing of every command's paths."""

import inspect
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem, get_completion_class

from ckptfs.config.paths import check_path
from ckptfs.remote.spec import is_url
from ckptfs_cli.output import print_document

_PATHS = {
    "directory",
    "path",
    "run",
    "source",
    "destination",
    "store",
    "remote",
    "scratch",
    "output",
    "config",
    "key_file",
}


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and paths.

    Example: ckptfs completion bash > ~/.local/share/bash-completion/completions/ckptfs
    """
    kind = get_completion_class(shell)
    assert kind is not None
    print_document(kind(context.find_root().command, {}, "ckptfs", "_CKPTFS_COMPLETE").source().encode())


class _AnyPath(click.types.StringParamType):
    """A path that must not be a URL. click.Path would stat it, which fails on a dead mount."""

    def __init__(self, inner: "click.ParamType[Any]") -> None:
        self.name, self._inner = inner.name, inner

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        is_stream = param and param.name in ("output", "destination") and value == "-"
        is_objects = param and param.name in ("source", "destination") and is_url(str(value))
        if param and ctx and param.name != "remote" and not (is_stream or is_objects):
            check_path(_name_of(param, ctx), value)
        return self._inner.convert(value, param, ctx)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def _name_of(parameter: click.Parameter, context: click.Context) -> str:
    if isinstance(parameter, click.Argument):
        return parameter.human_readable_name
    source = context.get_parameter_source(parameter.name or "")
    return str(parameter.envvar) if source is ParameterSource.ENVIRONMENT else parameter.opts[-1]


def fit_for_shell(command: click.Command) -> None:
    """Check and complete a command's paths, and keep its example on one line, so that it can be copied."""
    for parameter in command.params:
        if parameter.name in _PATHS:
            parameter.type = _AnyPath(parameter.type)
    text, found, example = inspect.cleandoc(command.help or "").partition("Example:")
    if found:
        command.help = f"{text.rstrip().removesuffix(chr(8)).rstrip()}\n\n\b\nExample:{example}"
