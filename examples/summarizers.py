"""Summarisers on the OpenAI and Anthropic SDKs. A summariser is any function from a prompt to its answer.

    summarizer = anthropic_summarizer(AsyncAnthropic(), model)
    compactor = SummarizingCompactor(normal_budget=100_000, summarizer=summarizer)

Neither handles errors: when a summariser fails, the compactor goes on without it and says so.
"""

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from agentstate import Summarizer


def openai_summarizer(client: AsyncOpenAI, model: str) -> Summarizer:
    """For OpenAI, or for any server with the Chat Completions API, given the client's `base_url`."""

    async def summarize(prompt: str) -> str:
        reply = await client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": prompt}]
        )
        return reply.choices[0].message.content or ""

    return summarize


def anthropic_summarizer(client: AsyncAnthropic, model: str, max_tokens: int = 4096) -> Summarizer:
    """For Anthropic."""

    async def summarize(prompt: str) -> str:
        reply = await client.messages.create(
            model=model, max_tokens=max_tokens, messages=[{"role": "user", "content": prompt}]
        )
        return "".join(block.text for block in reply.content if block.type == "text")

    return summarize
