"""Anthropic's memory tool, over an owner's memory. A file is an item under its path, and folders are implied."""

import itertools
from abc import abstractmethod
from collections import Counter
from functools import partial
from typing import Any, get_args
from weakref import WeakKeyDictionary

import msgspec

from agentstate._io import portal
from agentstate.errors import InvalidValue, SequenceConflict, Unsupported
from agentstate.integrations import requires
from agentstate.memory import vectors
from agentstate.memory.index import Index
from agentstate.memory.items import Items, Stored, deleting, writing
from agentstate.memory.memory import Memory
from agentstate.records import json_text
from agentstate.records.base import brief, now_utc
from agentstate.records.entries import State
from agentstate.runs.tools import ENCLOSING, Attempt
from agentstate.sync import SyncMemory

with requires("anthropic"):
    from anthropic import BaseModel
    from anthropic.lib.tools import BetaFunctionToolResultType, ToolError
    from anthropic.tools.memory import BetaAbstractMemoryTool, BetaAsyncAbstractMemoryTool
    from anthropic.types.beta import BetaCacheControlEphemeralParam

__all__ = ["AgentStateMemoryTool", "SyncAgentStateMemoryTool"]

_ROOT = "/memories"
_LONGEST_PATH, _LONGEST_FILE = 512, 1_000_000
_UNREACHED = 2**62  # A sequence that no log is at.
_given = WeakKeyDictionary[Attempt, Counter[str]]()


def _path(given: str) -> str:
    """The key that a path stands for."""
    names = [name for name in given.split("/") if name not in ("", ".")]
    path = "/" + "/".join(names)
    if not given.startswith("/") or names[:1] != [_ROOT[1:]] or ".." in names:
        raise ToolError(f"A path is {_ROOT} or lies under it, without '..'. This does not: {brief(given)}")
    if len(path) > _LONGEST_PATH or not path.isprintable():
        raise ToolError(f"A path has at most {_LONGEST_PATH} characters, all printable: {brief(given)}")
    return path


class _Files:
    """The files at one moment, with what a command would write and the versions that it relies on."""

    def __init__(self, index: Index, session_id: str | None) -> None:
        held = index.held(now_utc())
        self.stored = {state.key: each for state, each in held if state.key.startswith(f"{_ROOT}/")}
        self.entries: list[State] = []
        self.expected: dict[str, int] = {}
        self._session_id = session_id

    def under(self, path: str) -> list[str]:
        """The file at a path, or those in the folder there."""
        return [key for key in self.stored if key == path or key.startswith(f"{path}/")]

    def existing(self, path: str) -> list[str]:
        if not (keys := self.under(path)) and path != _ROOT:
            raise ToolError(f"There is nothing at {path}. View {_ROOT} to see what there is.")
        return keys

    def text(self, path: str) -> str:
        if path not in self.stored:
            self.existing(path)
            raise ToolError(f"{path} is a folder, not a file.")
        value = self.stored[path].value  # The application may have put any JSON value there.
        return value if isinstance(value, str) else json_text.dumps(value).decode()

    def claim(self, path: str) -> None:
        """Require that nothing is at a path, and that no file stands where it needs a folder."""
        if path == _ROOT or self.under(path):
            raise ToolError(f"{path} already exists. Edit it, delete it first, or choose another path.")
        while (path := path.rpartition("/")[0]) != _ROOT:
            if path in self.stored:
                raise ToolError(f"{path} is a file, so nothing can be put inside it.")
            self.expected[path] = 0

    def put(self, path: str, value: Any, was: Stored | None = None) -> None:
        if isinstance(value, str) and len(value) > _LONGEST_FILE:
            raise ToolError(f"A file holds at most {_LONGEST_FILE:,} characters. Split it.")
        self.expected[path] = self.stored[path].version if path in self.stored else 0
        expires_at = was.expires_at if was else None
        self.entries.append(writing(path, value, session_id=self._session_id, expires_at=expires_at))

    def remove(self, path: str) -> None:
        self.expected[path] = self.stored[path].version
        self.entries.append(deleting(path))


class _Command(msgspec.Struct, tag_field="command"):
    def apply(self, files: _Files) -> None:
        """Note the changes in `files`, or raise `ToolError`."""

    @abstractmethod
    def result(self, files: _Files) -> str:
        """What the model is told. That of a change must not depend on `files`, since a replay gives it again."""


class _View(_Command, tag="view"):
    path: str
    view_range: tuple[int, int] | None = None

    def result(self, files: _Files) -> str:
        if (path := _path(self.path)) not in files.stored:
            return self._listing(files, path)
        lines = files.text(path).split("\n")
        first, last = self.view_range or (1, -1)
        shown = [*enumerate(lines, 1)][max(first, 1) - 1 : None if last == -1 else last]
        return "\n".join([f"{path}, with line numbers:", *(f"{n:6}\t{line}" for n, line in shown)])

    @staticmethod
    def _listing(files: _Files, path: str) -> str:
        sizes = Counter({path: 0})
        for key in files.existing(path):
            size, names = len(files.text(key).encode(errors="replace")), key[len(path) + 1 :].split("/")
            sizes[path] += size
            for depth, name in enumerate(names[:2], 1):
                if name.startswith("."):
                    break
                sizes["/".join([path, *names[:depth]]) + "/" * (depth < len(names))] += size
        rows = (f"{size}B\t{name}" for name, size in sorted(sizes.items()))
        return "\n".join([f"{path}, two levels deep and without hidden files:", *rows])


class _Create(_Command, tag="create"):
    path: str
    file_text: str

    def apply(self, files: _Files) -> None:
        files.claim(path := _path(self.path))
        files.put(path, self.file_text)

    def result(self, files: _Files) -> str:
        return f"Created {self.path}."


class _Replace(_Command, tag="str_replace"):
    path: str
    old_str: str
    new_str: str

    def apply(self, files: _Files) -> None:
        text = files.text(path := _path(self.path))
        before = text.split(self.old_str)[:-1] if self.old_str else []
        if (count := text.count(self.old_str)) == 0:
            raise ToolError(f"Nothing was changed: old_str is not in {path}. It must match exactly.")
        if count > 1:
            breaks = self.old_str.count("\n")
            ends = itertools.accumulate(each.count("\n") + breaks for each in before[:50])
            lines = ", ".join(str(end - breaks + 1) for end in ends)
            found = f"occurs {count} times in {path}, at lines {lines}" if before else "is empty"
            raise ToolError(f"Nothing was changed: old_str {found}. Give text that occurs once.")
        files.put(path, text.replace(self.old_str, self.new_str), files.stored[path])

    def result(self, files: _Files) -> str:
        return f"Replaced the text in {self.path}."


class _Insert(_Command, tag="insert"):
    path: str
    insert_line: int
    insert_text: str

    def apply(self, files: _Files) -> None:
        text = files.text(path := _path(self.path))
        lines = text.removesuffix("\n").split("\n") if text else []
        if not 0 <= self.insert_line <= len(lines):
            raise ToolError(f"insert_line must be from 0 (the top) to {len(lines)} (the end) for {path}.")
        lines.insert(self.insert_line, self.insert_text.rstrip("\n"))
        files.put(path, "\n".join(lines).removesuffix("\n") + "\n", files.stored[path])

    def result(self, files: _Files) -> str:
        return f"Inserted the text after line {self.insert_line} of {self.path}."


class _Delete(_Command, tag="delete"):
    path: str

    def apply(self, files: _Files) -> None:
        if (path := _path(self.path)) == _ROOT:
            raise ToolError(f"{_ROOT} itself cannot be deleted. Delete what is in it.")
        for key in files.existing(path):
            files.remove(key)

    def result(self, files: _Files) -> str:
        return f"Deleted {self.path}."


class _Rename(_Command, tag="rename"):
    old_path: str
    new_path: str

    def apply(self, files: _Files) -> None:
        old, new = _path(self.old_path), _path(self.new_path)
        keys = files.existing(old)
        files.claim(new)
        if new.startswith(f"{old}/"):
            raise ToolError(f"{old} cannot be moved into itself.")
        for key in keys:
            files.put(_path(new + key.removeprefix(old)), files.stored[key].value, files.stored[key])
            files.remove(key)

    def result(self, files: _Files) -> str:
        return f"Moved {self.old_path} to {self.new_path}."


class _Clear(_Command):
    def apply(self, files: _Files) -> None:
        for key in files.stored:
            files.remove(key)

    def result(self, files: _Files) -> str:
        return f"Deleted everything in {_ROOT}."


_Asked = _View | _Create | _Replace | _Insert | _Delete | _Rename


def _parsed(input: object) -> _Command:
    """The SDK validates nothing."""
    if isinstance(input, BaseModel):
        input = input.to_dict(warnings=False)
    try:
        command: _Command = msgspec.convert(input, _Asked)
    except (msgspec.ValidationError, UnicodeError) as error:
        names = ", ".join(each.__struct_config__.tag for each in get_args(_Asked))
        raise ToolError(f"Wrong arguments: {error}. The commands are {names}.") from error
    return command


def _origin(command: _Command) -> tuple[str | None, str | None]:
    """The session whose tool is running, and an idempotency key that a replay of its call arrives at too."""
    if not (attempts := ENCLOSING.get()):
        return None, None
    attempt, digest = attempts[-1], vectors.digest(repr(command))
    given = _given.setdefault(attempt, Counter())
    given[digest] += 1  # One tool may give the same command twice, and mean it.
    return attempt.session_id, f"{attempt.call.key} {digest} {given[digest]}"


async def _was_written(items: Items, key: str) -> bool:
    """Ask by an append that cannot be stored: a known key is acknowledged before the sequence is compared."""
    try:
        await items.log.append(items.id, [deleting(_ROOT)], _UNREACHED, key)
    except (SequenceConflict, Unsupported):
        return False
    return True


async def _run(items: Items, command: _Command, session_id: str | None, key: str | None) -> str:
    """Carry out a command as one batch, and start again if a file that it relies on has changed meanwhile."""
    tried = None
    while True:
        index = await Index.of(items)
        seen, files = index.meta, _Files(index, session_id)
        try:
            command.apply(files)
            if files.entries:
                await items.write(files.entries, files.expected, key)
        except ToolError:
            if not (key and await _was_written(items, key)):  # Else its own effect is what is in the way.
                raise
        except SequenceConflict:
            if seen == tried and seen.sequence:  # Nothing has changed, so nor would the outcome.
                raise
            tried = seen
            continue
        return json_text.well_formed(command.result(files))


class AgentStateMemoryTool(BetaAsyncAbstractMemoryTool):
    """Anthropic's memory tool, for the SDK's async tool runner or for `Run.call_tool`.

    Each command is atomic. One that is wrong raises the SDK's `ToolError`, for the model to read. Under
    `Run.call_tool`, a call that is run again after a crash changes nothing twice, so `if_unknown="retry"` is safe.

    Args:
        memory: What `SessionStore.memory` gives. A file is the item whose key is its path.
        cache_control: A cache mark for the tool's definition.
    """

    def __init__(
        self, memory: Memory, *, cache_control: BetaCacheControlEphemeralParam | None = None
    ) -> None:
        if not isinstance(memory, Memory):
            raise InvalidValue(f"memory must be what SessionStore.memory() gives, not {brief(memory)}")
        super().__init__(cache_control=cache_control)
        self._items = memory._items

    async def __call__(self, /, **arguments: Any) -> BetaFunctionToolResultType:
        """`call`, with the model's input as keyword arguments."""
        return await self.call(arguments)

    async def call(self, input: object) -> BetaFunctionToolResultType:
        """Check and carry out the model's `input`, and return what the model is told."""
        _parsed(input)
        return await super().call(input)

    async def _do(self, command: object) -> str:
        """Carry out the SDK's `command`, and return what the model is told."""
        parsed = _parsed(command)
        return await _run(self._items, parsed, *_origin(parsed))

    view = create = str_replace = insert = delete = rename = _do

    async def clear_all_memory(self) -> str:
        """Delete every file, and say so. The owner's other items stay."""
        return await _run(self._items, _Clear(), *_origin(_Clear()))


class SyncAgentStateMemoryTool(BetaAbstractMemoryTool):
    """`AgentStateMemoryTool`, for the SDK's synchronous tool runner or for `SyncRun.call_tool`.

    Args:
        memory: What `SyncSessionStore.memory` gives.
        cache_control: A cache mark for the tool's definition.
    """

    def __init__(
        self, memory: SyncMemory, *, cache_control: BetaCacheControlEphemeralParam | None = None
    ) -> None:
        if not isinstance(memory, SyncMemory):
            raise InvalidValue(f"memory must be what SyncSessionStore.memory() gives, not {brief(memory)}")
        super().__init__(cache_control=cache_control)
        self._items = memory._target._items

    def __call__(self, /, **arguments: Any) -> BetaFunctionToolResultType:
        """`call`, with the model's input as keyword arguments."""
        return self.call(arguments)

    def call(self, input: object) -> BetaFunctionToolResultType:
        """Check and carry out the model's `input`, and return what the model is told."""
        _parsed(input)
        return super().call(input)

    def _do(self, command: object) -> str:
        """Carry out the SDK's `command`, and return what the model is told."""
        parsed = _parsed(command)
        return portal.call(partial(_run, self._items, parsed, *_origin(parsed)))

    view = create = str_replace = insert = delete = rename = _do

    def clear_all_memory(self) -> str:
        """Delete every file, and say so. The owner's other items stay."""
        return portal.call(partial(_run, self._items, _Clear(), *_origin(_Clear())))
