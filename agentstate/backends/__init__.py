"""Ordered, atomic, durable batches of bytes. Nothing here knows what an agent is."""
