"""The manual's examples run, and it names every command and option."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agentstate.cli.app import COMMANDS, _app
from tests import doc_page, forks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = {
    "openai-agents": "agents",
    "langgraph": "langgraph",
    "pydantic-ai": "pydantic_ai",
    "claude-agent-sdk": "claude_agent_sdk",
}


def try_page(page, folder):
    """`doc_page` in a new process, whose working folder and default store are both in `folder`."""
    places = dict.fromkeys(["HOME", "XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"], str(folder))
    uses_framework = "from agentstate.integrations" in page.read_text(encoding="utf-8")
    server = forks.FRAMEWORKS if uses_framework else forks.PROCESSES
    return server.python(doc_page.__file__, page, cwd=folder, env=os.environ | places)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    assert len(doc_page.BLOCK.findall(text)) == text.count("```python")
    if page.stem in FRAMEWORKS and importlib.util.find_spec(FRAMEWORKS[page.stem]) is None:
        pytest.skip("its framework is not installed")
    result = try_page(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("comment", "code", "error"),
    [
        ("", "await asyncio.sleep(0); assert shared == 2", "AssertionError"),
        ("<!-- not run: needs a key -->\n", "1 / 0", None),
        ("<!-- not run: needs a key -->\n", "def (", "SyntaxError"),
    ],
)
def test_a_wrong_example_is_noticed(tmp_path, comment, code, error):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nimport asyncio\nshared = 1\n```\n\n{comment}```python\n{code}\n```\n")
    result = try_page(page, tmp_path)
    assert result.returncode == (1 if error else 0)
    assert error is None or error in result.stderr


def test_the_readme_example_refunds_once_when_it_is_killed_and_run_again(tmp_path):
    code = doc_page.BLOCK.search(PAGES[0].read_text(encoding="utf-8"))["code"]
    code = "import os\n" + code.replace("lambda order: ", "lambda order: print('paid', flush=True) or ")
    killed = code.replace("return Message.assistant(messages[-1].text)", "os.kill(os.getpid(), 9)")
    runs = [
        subprocess.run([sys.executable, "-c", each], cwd=tmp_path, capture_output=True, text=True)
        for each in (killed, code, code)
    ]
    assert [(run.returncode, run.stdout) for run in runs] == [(-9, "paid\n"), (0, ""), (0, "")]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_and_option_is_documented(name):
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert f"## `agentstate {name}`" in manual
    usage = CliRunner().invoke(_app(), [name, "--help"]).output
    options = set(re.findall(r"--[a-z-]+", usage)) - {"--help"}
    assert "--store" in options or name == "generate-key"
    assert {option for option in options if f"`{option}" not in manual} == set()


def test_the_demo_refunds_once_across_a_kill():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "kill_and_resume.py"], text=True)
    assert printed.count("the bank pays") == 1
    assert "SIGKILL" in printed and "is on its way." in printed
    assert len(set(re.findall(r"Process (\d+)", printed))) == 2


def test_the_example_of_two_processes_runs():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "two_processes.py"], text=True)
    assert printed.count("equal to the original") == 2
    assert len(set(re.findall(r"Process (\d+)", printed))) == 2
