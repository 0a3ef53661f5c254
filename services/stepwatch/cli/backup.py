"""The `backup` command."""

import os
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from stepwatch.cli.options import Data, Url
from stepwatch.cli.output import say
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.settings import load
from stepwatch.units import format_bytes

commands = Typer()


BACKUPS = "stepwatch-*.tar"


@commands.command()
def backup(
    path: Annotated[Path, Argument(help="A new .tar file, or a folder to put one in.")],
    data: Data = None,
    url: Url = None,
) -> None:
    """Copy the store and its archive as of one moment, while ingest goes on."""
    from stepwatch.access.connect import connect
    from stepwatch.store.archive.writer import sync

    if path.is_dir() or path.suffix != ".tar":
        path /= BACKUPS.replace("*", f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
    if path.exists():
        raise BadInputError(f"{path} already exists")
    draft = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # It holds users' source code, so it is theirs alone until they say otherwise.
        with (
            open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
            connect(load(data=data, url=url)) as access,
            closing(access.backup()) as chunks,
        ):
            file.writelines(chunks)
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
    say(f"Backed up {format_bytes(path.stat().st_size)} to:")
    print(path)
