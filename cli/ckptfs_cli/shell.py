"""completion, and what makes every command's help and completion fit a shell."""

import inspect
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class

_PATHS = {"directory", "path", "run", "source", "destination", "store", "remote", "scratch", "output"}


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and paths.

    Example: ckptfs completion bash > ~/.local/share/bash-completion/completions/ckptfs
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "ckptfs", "_CKPTFS_COMPLETE").source())


class _AnyPath(click.types.StringParamType):
    """Completes like click.Path. That one would also look at the path, which may be on a dead mount."""

    def __init__(self, inner: "click.ParamType[Any]") -> None:
        self.name, self._inner = inner.name, inner

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._inner.convert(value, param, ctx)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def fit_for_shell(command: click.Command) -> None:
    """Complete its paths, and keep its example on a line of its own, where it can be copied."""
    for parameter in command.params:
        if parameter.name in _PATHS:
            parameter.type = _AnyPath(parameter.type)
    text, found, example = inspect.cleandoc(command.help or "").partition("Example:")
    if found:
        command.help = f"{text.rstrip().removesuffix(chr(8)).rstrip()}\n\n\b\nExample:{example}"
