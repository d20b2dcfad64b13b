"""The model's view of a log: compacted, and valid for any provider."""
