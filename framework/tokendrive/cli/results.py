"""`tokendrive compare` and `tokendrive report`."""

import typer

app = typer.Typer()
