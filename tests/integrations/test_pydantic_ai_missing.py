import subprocess
import sys


def test_only_the_integration_needs_the_framework_and_says_how_to_get_it():
    code = (
        "import sys; sys.modules['pydantic_ai'] = None\n"
        "import agentstate.formats.pydantic_ai, agentstate.integrations.pydantic_ai"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install "/path/to/agentstate[pydantic-ai]"' in done.stderr
