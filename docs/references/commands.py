"""commands.md, from the commands' own help."""

import inspect

import click

from covey.cli import root

OPENING = """\
# Commands

With `--json`, stdout is one JSON document and progress goes to stderr. The exit status is 0 for
success, 2 for bad input, and 1 otherwise. `covey --version` prints the version. For completion,
add `eval "$(_COVEY_COMPLETE=bash_source covey)"` to your shell's start-up file, or the same with
`zsh_source`; in fish, `_COVEY_COMPLETE=fish_source covey | source`.

This page is written by `make references`.
"""


def _paragraph(text: str) -> str:
    if not text.startswith("\b"):
        return text
    lines = [line.strip() for line in text.splitlines()[1:] if not line.endswith(":")]
    return "\n".join(["```sh", *lines, "```"])


def _section(name: str, command: click.Command) -> list[str]:
    context = click.Context(command, info_name=name)
    if isinstance(command, click.Group):
        parts = sorted(command.commands.items())
        return [line for word, each in parts for line in _section(f"{name} {word}", each)]
    usage = " ".join(["covey", name, *command.collect_usage_pieces(context)[1:]])
    about = inspect.cleandoc(command.help or "").split("\n\n")
    lines = [f"## `{usage}`\n", *(f"{_paragraph(each)}\n" for each in about)]
    options = (each for each in command.params if isinstance(each, click.Option))
    if records := [record for each in options if (record := each.get_help_record(context))]:
        cells = ([" ".join(text.split()).replace("|", r"\|") for text in each] for each in records)
        lines += ["| Flag | Meaning |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in cells), ""]
    return lines


def reference() -> str:
    context, lines = click.Context(root), [OPENING]
    for name in root.list_commands(context):
        lines += _section(name, root.get_command(context, name))
    return "\n".join(lines)
