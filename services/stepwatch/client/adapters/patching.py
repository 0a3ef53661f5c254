"""Acting when a module has been imported, and around a method."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stepwatch.client.adapters.shield import shielded

ImportHook = Callable[[Any], object]


def surround(kind: Any, method: str, context: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Each call of `method` runs in `context(self)`, which neither sees nor raises an exception."""
    original = getattr(kind, method)

    @shielded
    def enter(stack: ExitStack, instance: Any) -> None:
        stack.enter_context(context(instance))

    leave = shielded(ExitStack.close)

    @functools.wraps(original)
    def surrounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        stack = ExitStack()
        enter(stack, self)
        try:
            return original(self, *args, **kwargs)
        finally:
            leave(stack)

    setattr(kind, method, surrounded)


def after_import(hooks: Mapping[str, ImportHook]) -> None:
    """Calls each hook with its module: at once if that is imported, and else when it has been."""
    waiting = {}
    for name, hook in hooks.items():
        if module := sys.modules.get(name):
            shielded(hook)(module)
        else:
            waiting[name] = shielded(hook)
    sys.meta_path.insert(0, _Finder(waiting))


class _Finder:
    def __init__(self, hooks: Mapping[str, ImportHook]) -> None:
        self._hooks = hooks
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another tool's finder may ask all the finders in turn, as this one does.
        if name not in self._hooks or name in self._searching or target is not None:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._hooks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real loader, and puts that back before the module runs."""

    def __init__(self, spec: ModuleSpec, hook: ImportHook) -> None:
        self._spec, self._hook = spec, hook
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._hook(module)
