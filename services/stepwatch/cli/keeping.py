"""The commands that archive, delete, back up and restore."""

from typer import Typer

commands = Typer()
