"""`tokendrive data generate` and `tokendrive drive`: the generated world."""

import typer

app = typer.Typer()
