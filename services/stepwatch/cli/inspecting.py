"""The commands that describe and compare runs."""

from typer import Typer

commands = Typer()
