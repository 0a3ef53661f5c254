"""Finds the top-level data folders, which a wheel carries inside the package."""

from pathlib import Path


def data_folder(name: str) -> Path:
    package = Path(__file__).resolve().parent
    for folder in (package / "_data" / name, package.parent.parent / name):
        if folder.is_dir():
            return folder
    raise FileNotFoundError(f"this installation of Stepwatch has lost its {name} folder")
