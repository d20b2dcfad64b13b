"""Full-text search over sessions. The index is a cache, and the log is the truth."""
