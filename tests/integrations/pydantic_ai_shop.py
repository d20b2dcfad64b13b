"""An agent with a scripted model. As a program, it takes a store, a file of effects and an action."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from pydantic_ai import Agent, DeferredToolRequests
from pydantic_ai.conversation import Conversation
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import agentstate
from agentstate.integrations.pydantic_ai import AgentStateCapability, AgentStateConversations


def scripted(messages, info):
    """Calls the tools that the prompt names, always under the same ids, then repeats their results."""
    last = messages[-1].parts
    if last[-1].part_kind == "user-prompt":
        return ModelResponse([ToolCallPart(name, {}, name) for name in last[-1].content.split()])
    return ModelResponse([TextPart(" ".join(str(part.content) for part in last))])


def shop(conversations, effect, *capabilities, **options):
    agent = Agent(
        FunctionModel(scripted),
        instructions="Be brief.",
        output_type=[str, DeferredToolRequests],
        capabilities=[AgentStateCapability(conversations, **options), *capabilities],
    )

    @agent.tool_plain(sequential=True)
    async def track():
        return await effect("track")

    @agent.tool_plain(sequential=True)
    async def charge():
        return await effect("charge")

    @agent.tool_plain(requires_approval=True)
    async def refund():
        return await effect("refund")

    return agent


async def turn(agent, conversations, prompt=None):
    conversation = await conversations.load("c") or Conversation(conversation_id="c")
    requests = conversation.deferred_tool_requests
    results = requests and requests.build_results(approve_all=True)
    return await agent.run(prompt, conversation=conversation, deferred_tool_results=results)


async def main(location, effects, prompt=None):
    async def effect(name):
        with Path(effects).open("a") as file:
            print(name, file=file)
        if name == "charge":
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{name} done"

    conversations = AgentStateConversations(agentstate.connect(location))
    agent = shop(conversations, effect)
    await turn(agent, conversations)
    await turn(agent, conversations, prompt)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
