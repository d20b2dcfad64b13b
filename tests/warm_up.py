"""For a fork server: the package loads its modules at their first use, which each child would do again.

test_imports.py checks, in new interpreters, what a program loads.
"""

import contextlib
import importlib
import pkgutil

import agentstate

_LEFT_OUT = ("agentstate.integrations", "agentstate.testing")


def _load(package):
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if found.name not in _LEFT_OUT and not found.name.endswith("__main__"):
            with contextlib.suppress(ImportError, agentstate.Unsupported):  # An extra is not installed.
                module = importlib.import_module(found.name)
                if found.ispkg:
                    _load(module)


_load(agentstate)
