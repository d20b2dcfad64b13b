"""The store contract as a pytest suite, for agentstate's own backends and for outside ones."""

import pytest

# Before the imports, so that a failed assertion shows its values.
pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("concurrency", "features", "queries", "values", "writes"))
)

from agentstate.testing.concurrency import ConcurrencyTests  # noqa: E402
from agentstate.testing.features import FeatureTests  # noqa: E402
from agentstate.testing.queries import QueryTests  # noqa: E402
from agentstate.testing.values import ValueTests  # noqa: E402
from agentstate.testing.writes import WriteTests  # noqa: E402

__all__ = ["SessionStoreContract"]


class SessionStoreContract(WriteTests, ValueTests, QueryTests, ConcurrencyTests, FeatureTests):
    """Inherit this in a class named `Test...`, and give it a fixture `store`: an empty `SessionStore`.

    Set a flag to False for what the store lacks:

    - `expected_sequences`, `idempotency_keys`: `append` must then raise `Unsupported` for that argument.
    - `sequences_survive_deletion`, `checks_input`, `several_loops`: their tests are skipped.
    """
