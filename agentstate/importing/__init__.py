"""Bringing transcripts from files into a store."""

from agentstate.importing.importer import ImportedSession, ImportResult, import_file

__all__ = ["ImportResult", "ImportedSession", "import_file"]
