"""The `tokendrive` command. It only parses arguments and prints; each command imports its work when it runs."""

import sys

import typer

from tokendrive.cli import data, results, runs, world
from tokendrive_data.errors import UserError

app = typer.Typer(
    help="Train, evaluate and run token-based driving planners and world models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(data.app, name="data")
app.add_typer(runs.app)
app.add_typer(world.app)
app.add_typer(results.app)


def main() -> None:
    try:
        app(prog_name="tokendrive")
    except UserError as error:
        sys.exit(f"error: {error}")
