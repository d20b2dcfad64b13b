"""Files as people save them, through `import_file`."""

import json

import pytest

from agentstate import Custom, InvalidValue, connect, formats
from agentstate.importing import import_file

pytestmark = pytest.mark.anyio

CHAT = [{"role": "user", "content": "Café\u2028or\r\ntea? 🍵"}, {"role": "assistant", "content": "Tea."}]
LINES = "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in CHAT)
PRETTY = json.dumps(CHAT, indent=2, ensure_ascii=False)


@pytest.fixture
def store():
    return connect("memory://")


@pytest.fixture
def bring(store, tmp_path):
    async def bring(content):
        path = tmp_path / "chat.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return await import_file(store, path)

    return bring


async def stored(store, session):
    return getattr(formats, session.format).encode(await store.session(session.id).messages())


@pytest.mark.parametrize("text", [LINES, PRETTY], ids=["lines", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
async def test_every_way_of_saving_gives_the_same_session(store, bring, text, encoding):
    (first,) = (await bring(text.encode(encoding))).sessions
    assert await stored(store, first) == CHAT
    for line_end in ["\r\n", "\r", "\n\n \t\n"]:
        again = await bring(text.replace("\n", line_end).encode(encoding))
        assert [(each.id, each.created) for each in again.sessions] == [(first.id, False)]
        assert again.skipped == []


async def test_a_last_line_cut_at_any_byte_is_skipped_and_named(store, bring):
    last = json.dumps(CHAT[0], ensure_ascii=False).encode()
    for length in range(1, len(last)):
        result = await bring(LINES.encode() + b"\n" + last[:length])
        assert result.skipped == ["line 4: the last line is cut short, and was skipped"]
        assert await stored(store, result.sessions[0]) == CHAT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no messages"),
        ("[]", "no messages"),
        (f"```json\n{PRETTY}\n```", "line 1.*Markdown code fence"),
        (f"// exported\n{LINES}", "line 1.*a comment"),
        (PRETTY[:-2] + ",\n]", "trailing comma"),
        (LINES + '{"role": "user", "content": "a",}', "line 3.*trailing comma"),
        ('{"messages": []}', "no messages"),
        (PRETTY[:-10], "line 8.*cut short"),
        (LINES + '{"role": "us\n' + LINES, "line 3.*cut short"),
        (LINES + "{'role': 'user'}\n", "line 3.*not valid JSON"),
        (LINES + '\n{"role": "narrator", "content": ""}\n', "line 4.*narrator"),
        (LINES + '{"role": "user", "content": "a", "content": "b"}\n', "line 3.*'content' twice"),
        (LINES + '{"role": "user", "content": "a", "score": NaN}\n', "line 3.*nan"),
        (LINES.encode() + '{"role": "user", "content": "é"}'.encode("cp1252"), "line 3.*not valid UTF-8"),
        ('\n{"messages": [7]}\n{"messages": [8]}\n', r"line 2.*messages\[0\]"),
        (json.dumps({"chosen": CHAT, "rejected": CHAT}), "'chosen' and 'rejected'"),
        ('{"name": "a package"}', "none of the formats"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (b"SQLite format 3\0", "an SQLite database"),
    ],
)
async def test_a_bad_file_is_refused_whole_with_its_cause(store, bring, content, message):
    with pytest.raises(InvalidValue, match=message):
        await bring(content)
    assert await store.list() == []


async def test_a_file_past_the_limit_is_refused(store, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InvalidValue, match="limit of 1 GiB"):
        await import_file(store, tmp_path / "big")


@pytest.mark.parametrize("join", [json.dumps, lambda values: "\n".join(map(json.dumps, values))])
async def test_each_conversation_of_a_file_is_a_session(store, bring, join):
    result = await bring(join([{"messages": CHAT}, CHAT[:1], {"messages": CHAT}]))
    assert [await stored(store, session) for session in result.sessions] == [CHAT, CHAT[:1], CHAT]
    assert len(await store.list()) == 3


@pytest.mark.parametrize(
    ("format", "request_"),
    [
        ("anthropic", {"system": "Be brief.", "messages": CHAT}),
        ("openai_responses", {"instructions": "Be brief.", "input": CHAT}),
    ],
)
async def test_nothing_of_a_request_is_lost(store, bring, format, request_):
    (session,) = (await bring(json.dumps({"model": "m", **request_}))).sessions
    assert session.format == format
    assert await stored(store, session) == [{"role": "system", "content": "Be brief."}, *CHAT]
    settings = (await store.session(session.id).entries())[-1]
    assert isinstance(settings, Custom)
    assert settings.data == {"model": "m"}


async def test_provider_samples_are_detected(store, shared_data):
    for format in ("openai_chat", "openai_responses", "anthropic"):
        paths = list((shared_data / "samples" / "frameworks").glob(f"{format}_*.json"))
        assert paths
        for path in paths:
            (session,) = (await import_file(store, path)).sessions
            assert session.format == format
            assert await stored(store, session) == json.loads(path.read_bytes())
