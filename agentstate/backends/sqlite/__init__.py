"""One SQLite file for all sessions. docs/format.md specifies the tables."""
