"""The flags and helpers that all parts of the contract share."""

from typing import ClassVar

import pytest

from agentstate import Message, SessionEntry, SessionStore


class ContractPart:
    """What a store claims to offer, and the event loop that its tests run on."""

    pytestmark: ClassVar = [pytest.mark.anyio]

    expected_sequences: ClassVar[bool] = True
    idempotency_keys: ClassVar[bool] = True
    sequences_survive_deletion: ClassVar[bool] = True
    checks_input: ClassVar[bool] = True
    several_loops: ClassVar[bool] = True

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    def needs(self, *flags: str) -> None:
        """Skip the test unless the store claims all of these."""
        for flag in flags:
            if not getattr(self, flag):
                pytest.skip(f"{flag} is False")


def said(*texts: str) -> list[SessionEntry]:
    """A user's message for each text."""
    return [Message.user(text) for text in texts]


async def texts_of(store: SessionStore, id: str = "s") -> list[str]:
    """The text of each message in a session's log."""
    return [entry.text for entry in await store.session(id).entries() if isinstance(entry, Message)]
