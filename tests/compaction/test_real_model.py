"""Compaction with a real language model, which is downloaded from the Hugging Face hub.

With torch and transformers installed, this prints the summary:

    AGENTSTATE_TEST_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct pytest -s tests/compaction/test_real_model.py
"""

import os

import pytest

from agentstate import Message
from agentstate.compaction.compactor import SummarizingCompactor
from agentstate.records.parts import ToolCall

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

TASK = "Refund order A-1042, and only to the card that paid for it."
WINDOW = 1000


class LocalModel:
    """A chat model as a summariser, with greedy decoding so that a run can be repeated."""

    def __init__(self, name):
        transformers = pytest.importorskip("transformers")
        pytest.importorskip("torch").set_num_threads(1)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
        self.prompts, self.answers = [], []

    def count(self, text):
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def __call__(self, prompt):
        inputs = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        )
        output = self.model.generate(**inputs, max_new_tokens=60, do_sample=False)
        self.prompts.append(prompt)
        self.answers.append(
            self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )
        return self.answers[-1]


@pytest.fixture
def model(monkeypatch):
    name = os.environ.get("AGENTSTATE_TEST_MODEL")
    if not name:
        pytest.skip("AGENTSTATE_TEST_MODEL does not name a chat model")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return LocalModel(name)


def conversation():
    yield Message.system("You work in the customer service of a kitchen shop.")
    yield Message.user(TASK)
    items = ["kettle", "toaster", "blender", "whisk", "grater", "teapot", "ladle", "sieve", "pan", "scale"]
    for number, item in enumerate(items):
        yield Message.assistant(
            f"I will check the {item}.", ToolCall(f"c{number}", "inspect", {"item": item})
        )
        yield Message.tool(f"c{number}", f"The {item} came back damaged, and is worth {20 + number} euros.")
        yield Message.assistant(
            f"The warehouse has the {item} and confirms that it was damaged on the way, so it qualifies "
            "for a full refund. I have added it to the list. Shall I go on with the next item?"
        )
        yield Message.user("Yes, but do not send the money until you have checked everything.")


async def test_a_real_model_summarises_a_session(model):
    compactor = SummarizingCompactor(
        800, summarizer=model, summarizer_budget=WINDOW, count_tokens=model.count
    )
    result = await compactor.compact(list(conversation()))
    print(
        f"\n{result.tokens_before} -> {result.tokens_after} tokens, {len(model.prompts)} calls, {result.passes}"
    )
    print(*model.answers, result.summary, sep="\n---\n")
    assert model.answers[-1].strip()[:40] in result.summary
    assert max(map(model.count, model.prompts)) <= WINDOW
    assert result.tokens_after <= 800 < result.tokens_before
    assert any(TASK in message.text for message in result.messages)
