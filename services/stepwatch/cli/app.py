"""The commands.

Commands import what they need when they run, so that `--help` is quick and the gateway never loads
DuckDB.
"""

from typing import Annotated

import typer

from stepwatch.cli import (
    alerts,
    archive,
    backtest,
    backup,
    compare,
    consumer,
    dead_letters,
    delete,
    demo,
    export,
    gateway,
    import_,
    resend,
    restore,
    run,
    runs,
    serve,
    show,
    silence,
    sql,
    status,
    watch,
)

app = typer.Typer(
    name="stepwatch",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (
    *(run, demo, serve, gateway, consumer, import_, resend),
    *(sql, runs, show, compare, alerts, backtest, silence, watch),
    *(dead_letters, export, archive, delete, backup, restore, status),
):
    app.add_typer(_module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stepwatch {version('stepwatch')}")
        raise typer.Exit


@app.callback()
def _stepwatch(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Telemetry for machine-learning jobs."""
