"""Lends the client, and what it needs, to a Python that lacks them."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from .folder import PACKAGES


class Lender:
    """The last finder of all, so the job's own packages come first and its `sys.path` is as it was.

    A job that tries an optional import finds nothing new until the client itself is imported.
    """

    def __init__(self) -> None:
        lines = os.environ.get(PACKAGES, "").splitlines()
        self._folders = dict(line.split("=", 1) for line in lines)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "stepwatch" and "stepwatch" not in sys.modules:
            return None
        if name == "google" and "google.protobuf" in self._folders:
            return ModuleSpec(name, None, is_package=True)
        # A package that is built for one version of Python is lent only to that version.
        folder = self._folders.get(name) or self._folders.get(
            f"{name} {sys.implementation.cache_tag}"
        )
        return PathFinder.find_spec(name, [folder]) if folder else None
