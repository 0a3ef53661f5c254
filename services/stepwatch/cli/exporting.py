"""The `export` command."""

from typer import Typer

commands = Typer()
