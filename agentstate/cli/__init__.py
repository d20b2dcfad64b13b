"""The `agentstate` command: one more caller of the public API."""

from agentstate.cli.app import main

__all__ = ["main"]
