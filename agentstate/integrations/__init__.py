"""One module for each agent framework. Each needs its extra."""

import contextlib
from collections.abc import Iterator

from agentstate import InvalidValue, SessionStore
from agentstate.errors import MissingExtra, install_hint


@contextlib.contextmanager
def requires(extra: str) -> Iterator[None]:
    """Around the imports of a framework: if one fails, say what to install."""
    try:
        yield
    except ImportError as error:
        message = f"{error}. This integration {install_hint(extra)}"
        raise MissingExtra(message, name=error.name) from error


def checked_store(store: SessionStore) -> SessionStore:
    """The `store` argument of an integration."""
    if not isinstance(store, SessionStore):
        raise InvalidValue(
            f"store must be a SessionStore, as agentstate.connect() gives, not a {type(store).__name__}"
        )
    return store
