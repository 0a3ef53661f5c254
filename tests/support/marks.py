"""Marks tests by what their code, fixtures and parameters lead to. `make quick` runs the rest.

`outside`: an outside program. Tests find those through `need` or `torch_python`, which call
`missing`, or they import TensorFlow.
`processes`: a server, a command or a job in a process of its own, which takes seconds to start.
"""

import dis
import inspect
import re
import subprocess
from collections import Counter
from functools import cache
from types import CodeType

import pytest

from tests.support.programs import missing

_IMPORTS_TENSORFLOW = re.compile(r"^\s*(from|import) (tensorflow|keras)\b", re.MULTILINE)
# Roughly what each mark adds to a test.
_SECONDS = {"outside": 5, "processes": 2}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark in find_marks(*_list_roots(item)):
            item.add_marker(mark)
    _put_slow_files_first(items)


def _put_slow_files_first(items):
    """So that no xdist worker is left alone with a long file at the end."""
    seconds = Counter()
    for item in items:
        seconds[item.path] += 0.2 + sum(_SECONDS.get(mark.name, 0) for mark in item.iter_markers())
    items.sort(key=lambda item: (-seconds[item.path], item.path))


def _list_roots(item):
    yield item.function
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        yield definitions[-1].func
    if hasattr(item, "callspec"):
        yield from item.callspec.params.values()


def find_marks(*roots):
    """A root is a function, a class, or the text of a program. Other values lead nowhere."""
    waiting, seen, marks = list(roots), set(), set()
    while waiting:
        value = waiting.pop()
        if value is missing or (isinstance(value, str) and _IMPORTS_TENSORFLOW.search(value)):
            marks.add("outside")
        elif value is subprocess:
            marks.add("processes")
        elif _is_test_code(value) and value not in seen:
            seen.add(value)
            waiting += _list_used(value)
    return marks


def _is_test_code(value):
    is_code = inspect.isfunction(value) or inspect.isclass(value)
    return is_code and "tests" in (value.__module__ or "").split(".")


@cache
def _list_used(value):
    if inspect.isclass(value):
        return [*value.__bases__, *vars(value).values()]
    function = inspect.unwrap(value)
    # Hypothesis keeps the test that it wraps here.
    function = getattr(getattr(value, "hypothesis", None), "inner_test", function)
    return [*(function.__defaults__ or ()), *_read_code(function.__code__, function.__globals__)]


def _read_code(code, namespace):
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            yield f"import {value}"
        elif instruction.opname == "LOAD_GLOBAL":
            yield namespace.get(value)
        elif isinstance(value, CodeType):
            yield from _read_code(value, namespace)
        elif instruction.opname == "LOAD_CONST":
            yield value
