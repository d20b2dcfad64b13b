"""What a crash, a bad disk or a careless edit leaves in a log."""

import json
import shutil
import subprocess

import pytest

from agentstate import CorruptSession, JsonlSessionStore, Message, State, StorageError, VersionError

pytestmark = pytest.mark.anyio


def reopened(folder):
    return JsonlSessionStore(folder, fsync=False).session("s")


async def texts(folder):
    return [message.text for message in await reopened(folder).messages()]


@pytest.fixture
async def log(tmp_path):
    """A log of three batches, and its size after each."""
    path, sizes = tmp_path / "s.jsonl", []
    for batch in (["one"], ["two"], ["thrée", "four"]):
        await reopened(tmp_path).append(*map(Message.user, batch))
        sizes.append(path.stat().st_size)
    return path, sizes


async def test_a_tail_cut_at_any_byte_is_set_aside_before_the_next_append(log):
    path, sizes = log
    whole, torn = path.read_bytes(), path.with_suffix(".torn")
    for cut in range(sizes[1] + 1, sizes[2] - 1):
        path.write_bytes(whole[:cut])
        torn.unlink(missing_ok=True)
        assert await texts(path.parent) == ["one", "two"]
        assert path.read_bytes() == whole[:cut], "reading changes nothing"
        assert (await reopened(path.parent).append(Message.user("next"))).sequence == 3
        assert await texts(path.parent) == ["one", "two", "next"]
        assert torn.read_bytes().endswith(whole[sizes[1] : cut])


@pytest.mark.parametrize("ending", [b"", b"\0", b'\0{"type":"mess', b"\0" * 5000])
async def test_a_batch_that_lost_its_newline_is_kept(log, ending):
    path, _ = log
    path.write_bytes(path.read_bytes()[:-1] + ending)
    assert await texts(path.parent) == ["one", "two", "thrée", "four"]
    assert [meta.entry_count for meta in await JsonlSessionStore(path.parent).list()] == [4]
    await reopened(path.parent).append(Message.user("next"))
    assert await texts(path.parent) == ["one", "two", "thrée", "four", "next"]


async def test_a_batch_of_many_frames_is_all_or_nothing(log):
    path, sizes = log
    await reopened(path.parent).append(*(Message.user(str(n)) for n in range(200)))
    lines = path.read_bytes().splitlines(keepends=True)
    for count in range(len(lines) - 1, 0, -3):
        if len(kept := b"".join(lines[:count])) > sizes[2]:
            path.write_bytes(kept)
            assert len(await texts(path.parent)) == 4


async def test_a_garbled_batch_that_was_never_marked_as_synced_is_a_torn_tail(log):
    path, _ = log
    path.write_bytes(path.read_bytes()[:-1].replace(b"four", b"\0\0\0\0"))
    assert await texts(path.parent) == ["one", "two"]


async def test_a_changed_byte_anywhere_is_reported(log):
    path, _ = log
    whole = path.read_bytes()
    for offset in range(len(whole) - 1):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x10]) + whole[offset + 1 :])
        with pytest.raises(CorruptSession, match=r"byte \d+ of s\.jsonl"):
            await texts(path.parent)


async def test_nuls_between_good_lines_are_reported_with_their_offset(log):
    path, sizes = log
    whole = path.read_bytes()
    path.write_bytes(whole[: sizes[0]] + b"\0" * 300 + whole[sizes[0] :])
    with pytest.raises(CorruptSession, match=f"byte {sizes[0]} of"):
        await texts(path.parent)


@pytest.mark.parametrize("copies", [0, 2])
async def test_a_removed_or_repeated_batch_is_reported(log, copies):
    path, sizes = log
    whole = path.read_bytes()
    path.write_bytes(whole[: sizes[0]] + whole[sizes[0] : sizes[1]] * copies + whole[sizes[1] :])
    with pytest.raises(CorruptSession):
        await texts(path.parent)


@pytest.mark.parametrize("content", [b"", b'{"role":"user"}\n', b"\xff\xfe"])
async def test_a_file_that_is_no_log_is_never_overwritten_and_does_not_break_listing(log, content):
    folder = log[0].parent
    (folder / "other.jsonl").write_bytes(content)
    store, errors = JsonlSessionStore(folder), []
    with pytest.raises(CorruptSession):
        await store.append("other", [Message.user("x")])
    assert (folder / "other.jsonl").read_bytes() == content
    assert [meta.id for meta in await store.list(on_error=errors.append)] == ["s"]
    assert ["other.jsonl" in str(error) for error in errors] == [True]
    assert await store.delete("other")


async def test_a_renamed_log_says_what_its_name_should_be(log):
    path, _ = log
    shutil.copy(path, path.with_name("copy.jsonl"))
    with pytest.raises(StorageError, match=r"name must be s\.jsonl"):
        await JsonlSessionStore(path.parent).load("copy")


async def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "s.jsonl").write_text('{"id":"s"}\n{"format":2,"anything":"else"}\n')
    with pytest.raises(VersionError, match="format 2"):
        await texts(tmp_path)


async def test_a_log_reads_with_plain_tools(log):
    path, _ = log
    await reopened(path.parent).append(State({"a": 1}), Message.user("\ud83d\u2028"))
    lines = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    assert lines[0]["id"] == "s"
    assert [line["content"] for line in lines if line.get("type") == "message"][:3] == ["one", "two", "thrée"]


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
async def test_the_documented_jq_filter_works(log):
    found = subprocess.check_output(["jq", "-r", 'select(.type == "message") | .content', log[0]])
    assert found.decode().split() == ["one", "two", "thrée", "four"]
