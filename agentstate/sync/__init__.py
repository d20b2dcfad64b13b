"""The same API as plain calls, for code that is not async."""
