"""How neighbours count, on each engine."""

import pytest

from agentstate import Message

pytestmark = pytest.mark.anyio

FILLER = ["The garden needs water.", "Lunch was late.", "Trains run hourly."] * 5


@pytest.fixture
def positions(searched):
    async def search(query, *texts):
        await searched.session("s").append(*map(Message.user, [*texts, *FILLER]))
        return [hit.position for hit in await searched.search(query)]

    return search


async def test_a_question_finds_the_reply_that_has_none_of_its_words(positions):
    found = await positions(
        "What is the name of the puppy?", "Hello.", "Does the puppy have a name?", "Biscuit."
    )
    assert found[:2] == [1, 2]


async def test_keywords_find_only_the_entries_that_hold_them(positions):
    assert await positions("puppy name", "Hello.", "Does the puppy have a name?", "Biscuit.") == [1]


async def test_an_entry_with_every_word_beats_a_neighbour_that_repeats_one(positions):
    whole = "The puppy chewed a slipper, " + "and so on " * 40
    found = await positions("When did the puppy chew a slipper?", whole, "Puppy, puppy, puppy!")
    assert found[:2] == [0, 1]
