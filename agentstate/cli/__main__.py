"""`python -m agentstate.cli`, for when the `agentstate` script is not on the path."""

from agentstate.cli import main

main()
