"""The journal of a turn: streaming, tools, approvals and resuming."""
