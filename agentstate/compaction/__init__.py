"""Compaction: a pure plan first, then the summariser."""
