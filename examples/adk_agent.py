"""An ADK agent stops for a confirmation, and a new runner goes on with the stored decision. The model is scripted."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.tools.function_tool import FunctionTool
from google.genai.types import Content, Part

import agentstate
from agentstate.integrations.adk import AgentStatePlugin, AgentStateSessionService


class ScriptedModel(BaseLlm):
    """Asks for a refund, and then repeats its result."""

    async def generate_content_async(
        self, llm_request: Any, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        part = Part.from_function_call(name="refund", args={"order": 7})
        if answer := llm_request.contents[-1].parts[0].function_response:
            part = Part(text=answer.response["result"])
        yield LlmResponse(content=Content(role="model", parts=[part]))


def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


def new_runner(store: agentstate.SessionStore) -> tuple[Runner, AgentStatePlugin]:
    agent = LlmAgent(
        name="clerk",
        model=ScriptedModel(model="scripted"),
        tools=[FunctionTool(refund, require_confirmation=True)],
    )
    plugin, resumable = AgentStatePlugin(store), ResumabilityConfig(is_resumable=True)
    app = App(name="shop", root_agent=agent, plugins=[plugin], resumability_config=resumable)
    return Runner(app=app, session_service=AgentStateSessionService(store), auto_create_session=True), plugin


async def main(location: str) -> None:
    async with agentstate.connect(location) as store:
        runner, plugin = new_runner(store)
        prompt = Content(role="user", parts=[Part(text="Refund order 7")])
        async for _ in runner.run_async(user_id="ann", session_id="order-7", new_message=prompt):
            pass

        (waiting,) = await store.pending()
        print("Approving", waiting.tool_name, waiting.arguments)
        await store.session("shop/ann/order-7").approve(waiting)

        runner, plugin = new_runner(store)
        session = await runner.session_service.get_session(
            app_name="shop", user_id="ann", session_id="order-7"
        )
        assert session
        async for _ in runner.run_async(**await plugin.resume_input(session)):
            pass
        print((await store.session("shop/ann/order-7").messages())[-1].text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(f"{folder}/agents.db"))
