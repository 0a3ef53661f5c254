"""Found on the PYTHONPATH that `stepwatch run` gives. Any Python, even 2.7, must be able to run it.

It takes its folder off `sys.path`, runs the `sitecustomize` that it hid, and starts the hooks.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_STARTUP = os.path.dirname(_FOLDER)  # noqa: PTH120
_PACKAGE = "_stepwatch_startup"
_OLDEST_PYTHON = (3, 11)

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]  # noqa: PTH100
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
    if sys.version_info >= _OLDEST_PYTHON and _PACKAGE not in sys.modules:
        try:
            sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
            sys.modules[_PACKAGE].__path__ = [_STARTUP]
            __import__(_PACKAGE + ".hooks", fromlist=["start"]).start()
        except Exception:
            # The parent samples this process from outside, and says so.
            pass
