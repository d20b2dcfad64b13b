import os

LONG = os.environ.get("AGENTSTATE_LONG_TESTS") == "1"
