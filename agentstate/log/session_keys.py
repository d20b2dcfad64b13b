"""Each session's own key, wrapped by the store's key in the backend's keyring.

An id keeps its key for ever, also past a deletion, so no process can hold a stale one. A key is wrapped only by the
store key that the keyring's header names at that moment. So once a rotation has switched the header, the keys that it
has to rewrap can only get fewer.
"""

import contextlib
import hmac
import os
import zlib
from collections.abc import Sequence

from agentstate.backends.base import KEYRING_HEADER, Backend, key_digest, outcome
from agentstate.errors import AgentStateError, CorruptSession, EncryptionError, SessionNotFound
from agentstate.log.cipher import KEY_BYTES, Key, seal, unseal, wrong_key

_MOST_CACHED = 4096
_BATCH = 64  # New sessions wait while a batch is rewrapped.
_CHECKSUM_BYTES = 4


def _checksum(name: bytes, sealed: bytes) -> bytes:
    """Lets `verify` find a damaged key without the store's key."""
    return zlib.crc32(name + sealed).to_bytes(_CHECKSUM_BYTES)


def _is_intact(name: bytes, wrapped: bytes) -> bool:
    return wrapped[-_CHECKSUM_BYTES:] == _checksum(name, wrapped[:-_CHECKSUM_BYTES])


def _wrap(store_key: Key, name: bytes, secret: bytes) -> bytes:
    sealed = seal(store_key, secret, b"session key " + name)
    return sealed + _checksum(name, sealed)


class SessionKeys:
    """`store_keys` are those that the user gave, newest first."""

    def __init__(self, backend: Backend, store_keys: Sequence[Key]) -> None:
        self.store_keys = store_keys
        self._backend, self._keyring = backend, backend.keyring
        self._current: Key | None = None  # The header's, when it was last read.
        self._cached: dict[str, Key] = {}

    async def check(self, *, again: bool = False) -> None:
        """Raise unless one of the keys is the store's, or the store has none yet."""
        if again or self._current is None:
            await self._get([])

    async def _get(self, names: Sequence[bytes]) -> dict[bytes, bytes]:
        return self._checked(await self._keyring.get([KEYRING_HEADER, *names]))

    def _checked(self, found: dict[bytes, bytes]) -> dict[bytes, bytes]:
        header = found.get(KEYRING_HEADER)
        self._current = next((key for key in self.store_keys if key.id == header), None)
        if header is not None and self._current is None:
            raise wrong_key(self._backend.location)
        return found

    async def _current_key(self) -> Key:
        """The key that the header names. A new store gets the newest."""
        while self._current is None:
            self._checked(await self._keyring.put(None, {KEYRING_HEADER: self.store_keys[0].id}))
        return self._current

    def _lost(self, what: str) -> EncryptionError:
        return EncryptionError(
            f"the key of {what} is damaged or missing in the keyring of {self._backend.location}; "
            "restore the session from a backup, or delete it"
        )

    def _unwrap(self, name: bytes, wrapped: bytes, what: str) -> bytes:
        if not _is_intact(name, wrapped):
            raise self._lost(what)
        return unseal(self.store_keys, wrapped[:-_CHECKSUM_BYTES], b"session key " + name, what)

    def _open(self, id: str, wrapped: bytes) -> Key:
        key = Key(self._unwrap(key_digest(id), wrapped, f"session {id!r}"))
        if len(self._cached) >= _MOST_CACHED:
            self._cached.clear()
        self._cached[id] = key
        return key

    async def _require_session(self, id: str) -> None:
        with contextlib.suppress(CorruptSession):
            await self._backend.meta(id)

    async def to_read(self, id: str) -> Key:
        """A session's key. Raises `SessionNotFound` if there is neither a key nor a session."""
        if key := self._cached.get(id):
            return key
        name = key_digest(id)
        if name not in (found := await self._get([name])):
            await self._require_session(id)
            found = await self._get([name])  # Both may have been made just now.
        return self._open(id, found.get(name, b""))

    async def of_each(self, ids: Sequence[str]) -> list[Key | AgentStateError]:
        """The outcome of `to_read` for each id, in fewer round trips."""
        keys: dict[str, Key | AgentStateError] = {id: key for id in ids if (key := self._cached.get(id))}
        names = {id: key_digest(id) for id in ids if id not in keys}
        found = await self._get([*names.values()]) if names else {}
        for id, name in names.items():
            try:
                keys[id] = self._open(id, found[name]) if name in found else await self.to_read(id)
            except AgentStateError as error:
                keys[id] = error
        return [keys[id] for id in ids]

    async def to_write(self, id: str) -> tuple[Key, bool]:
        """A session's key, and whether this call stored it. A session that has lost its key never gets another."""
        if key := self._cached.get(id):
            return key, False
        name = key_digest(id)
        found = await self._get([name])
        if _is_intact(name, wrapped := found.get(name, b"")):
            return self._open(id, wrapped), False
        with contextlib.suppress(SessionNotFound):
            await self._require_session(id)
            return self._open(id, (await self._get([name])).get(name, b"")), False
        # A damaged key has to be overwritten, so writers that race to do that must agree on the new one.
        secret = (
            hmac.digest((await self._current_key()).secret, name + wrapped, "sha256")
            if name in found
            else os.urandom(KEY_BYTES)
        )
        return self._open(id, await self._store(name, secret, overwrite=name in found)), True

    async def _store(self, name: bytes, secret: bytes, *, overwrite: bool = False) -> bytes:
        """Store a key unless the name has one. Returns the one that it has then."""
        while True:
            key = await self._current_key()
            found = await self._keyring.put(key.id, {name: _wrap(key, name, secret)}, overwrite=overwrite)
            if name in found and not overwrite:
                return found[name]
            if self._checked(found).get(KEYRING_HEADER) == key.id:
                return found[name]

    async def confirm(self, id: str, key: Key) -> None:
        """For a write that makes a log with a key that it found: see that this key is stored, and durably.

        Its maker may have died before the sync, or the whole store may have been removed since it was cached.
        """
        name = key_digest(id)
        if not _is_intact(name, wrapped := await self._store(name, key.secret)):
            wrapped = await self._store(name, key.secret, overwrite=True)
        secret = outcome(self._unwrap, name, wrapped, "")
        if isinstance(secret, bytes) and secret != key.secret:
            self._cached.clear()
            raise EncryptionError(f"{self._backend.location} was replaced by another store while it was open")

    async def require_intact(self, id: str) -> None:
        """Raise if a session's key is damaged or missing. This needs no store key."""
        name = key_digest(id)
        if not _is_intact(name, (await self._keyring.get([name])).get(name, b"")):
            raise self._lost(f"session {id!r}")

    async def rotate(self) -> int:
        """See `SessionStore.rotate_key`."""
        newest = self.store_keys[0]
        await self.check(again=True)
        while (current := await self._current_key()).id != newest.id:
            self._checked(await self._keyring.put(current.id, {KEYRING_HEADER: newest.id}, overwrite=True))
        names = [name for name in await self._keyring.names() if name != KEYRING_HEADER]
        count, errors = 0, []
        for start in range(0, len(names), _BATCH):
            rewrapped = {}
            for name, wrapped in (await self._keyring.get(names[start : start + _BATCH])).items():
                if not wrapped.startswith(newest.id) and _is_intact(name, wrapped):
                    try:
                        rewrapped[name] = _wrap(newest, name, self._unwrap(name, wrapped, "a session"))
                    except EncryptionError as error:
                        errors.append(error)
            if rewrapped:
                await self._keyring.put(newest.id, rewrapped, overwrite=True)
                count += len(rewrapped)
            if (await self._get([])).get(KEYRING_HEADER) != newest.id:
                raise EncryptionError(f"another rotation of {self._backend.location} has taken over")
        # Also if nothing was left to do: an earlier call may have got no further.
        await self._keyring.scrub()
        if errors:
            raise EncryptionError(
                f"{len(errors)} of the sessions in {self._backend.location} need an older key than those given: "
                "add it to the end of encryption_key, and rotate again"
            ) from errors[0]
        return count
