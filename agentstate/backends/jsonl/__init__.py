"""One JSON Lines file for each session. docs/format.md specifies the files."""
