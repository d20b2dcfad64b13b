"""`agentstate export`, as a real process."""

import json

from agentstate import Message
from tests.cli.test_commands import failure, fill


def test_a_store_goes_through_standard_output_into_another(cli, tmp_path):
    fill(tmp_path / "s", {"one": [Message.user("部署")], "two": [Message.user("hello")]})
    with open(tmp_path / "all", "wb") as file:
        assert cli("export", "--store", "s", stdout=file, env={"PYTHONIOENCODING": "ascii"}).returncode == 0
    assert cli("import", "all", "--store", "t.db").returncode == 0
    exported = cli("export", "o", "--format", "anthropic", "--store", "t.db").stdout
    assert json.loads(exported) == [{"role": "user", "content": "部署"}]


def test_files_and_folders(cli, tmp_path):
    fill(tmp_path / "s", {"one": [Message.user("hello")], "two": [Message.user("there")]})
    assert cli("export", "one", "-o", "one.html", "--store", "s").stdout == "Wrote 1 file to one.html.\n"
    assert "<html" in (tmp_path / "one.html").read_text()
    assert "was kept" in failure(cli("export", "one", "-o", "one.html", "--store", "s"))
    assert "must be a folder" in failure(cli("export", "-o", "all.html", "--store", "s"), 2)
    assert "one session a file" in failure(cli("export", "--format", "swink", "--store", "s"), 2)
    files = json.loads(cli("export", "--format", "html", "-o", "site", "--json", "--store", "s").stdout)[
        "files"
    ]
    assert sorted(files) == ["site/index.html", "site/one.html", "site/two.html"]
