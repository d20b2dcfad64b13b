"""Bringing transcripts from files into a store."""

from agentstate.importing.importer import ImportedSession, ImportResult, import_file, import_paths

__all__ = ["ImportResult", "ImportedSession", "import_file", "import_paths"]
