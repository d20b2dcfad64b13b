"""For a fork server: a framework imports and builds much in its first turn, which each child would do again."""

import asyncio
import contextlib
import importlib
import logging
import tempfile
from pathlib import Path

from agentstate import connect
from tests.integrations.shop import Shop

# Only the async ones, since the others would leave a thread in a process that forks.
_DRIVERS = {
    "adk": "adk",
    "langgraph": "langgraph-agent-async",
    "openai_agents": "openai",
    "pydantic_ai": "pydantic",
}

logging.disable()
for module, label in _DRIVERS.items():
    # A framework that is missing or broken is left for its own tests to report.
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
        go = importlib.import_module(f"tests.integrations.drivers.{module}").DRIVERS[label]
        asyncio.run(go(connect("memory://"), Shop(Path(folder, "shop")), "charge 1", "pause"))
logging.disable(logging.NOTSET)
