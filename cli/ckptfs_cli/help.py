"""The layout of a command's `--help`: its own options first, then those that commands share."""

import click


class RuleOption(click.Option):
    """A rule of a retention policy."""


class VolumeOption(click.Option):
    """An option that says which volume is meant, or how to open it."""


_HEADINGS = {RuleOption: "Retention rules", VolumeOption: "General settings"}


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Options", *_HEADINGS.values())}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections[_HEADINGS.get(type(option), "Options")].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class Group(click.Group):
    command_class = Command
