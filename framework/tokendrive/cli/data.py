"""`tokendrive data ...`"""

import typer

app = typer.Typer(help="Make and inspect datasets.", no_args_is_help=True)
