"""The quick form of the chaos test. The model is scripted."""

from tests.runs import chaos
from tests.spread import LONG


def test_every_message_is_answered_and_no_effect_repeats_under_chaos(any_location, tmp_path):
    turns, kills, customers = (200, 12, 24) if LONG else (30, 6, 10)
    counts, faults = chaos.run(any_location, tmp_path, turns=turns, kills=kills, seed=1, customers=customers)
    assert not faults, faults
    assert counts["turns"] >= turns and counts["kills"] == kills
    happened = "takeovers cancels interrupts repeated_sends edits answers effects subagents reconnects"
    assert all(counts[name] for name in happened.split()), counts
