"""Google ADK, with the plugin and a confirmation."""

from collections.abc import Callable

from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.errors import StaleSessionError
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types

from agentstate import AgentStateError
from agentstate.formats import gemini
from agentstate.integrations.adk import AgentStatePlugin, AgentStateSessionService, idempotency_key

SESSION = "shop/ann/s"


class Scripted(BaseLlm):
    model: str = "scripted"
    reply: Callable

    async def generate_content_async(self, llm_request, stream=False):
        [content] = gemini.encode([self.reply(gemini.decode(llm_request.contents))])
        yield LlmResponse(content=types.Content.model_validate(content))


def runner_on(store, reply, tools, if_unknown="pause", **options):
    agent = LlmAgent(name="clerk", model=Scripted(reply=reply), tools=tools)
    plugin, resumable = AgentStatePlugin(store, if_unknown=if_unknown), ResumabilityConfig(is_resumable=True)
    app = App(name="shop", root_agent=agent, plugins=[plugin], resumability_config=resumable, **options)
    return Runner(app=app, session_service=AgentStateSessionService(store), auto_create_session=True), plugin


async def turn(runner, plugin, prompt):
    if prompt:
        message = types.Content(role="user", parts=[types.Part(text=prompt)])
        given = {"user_id": "ann", "session_id": "s", "new_message": message}
    else:
        session = await runner.session_service.get_session(app_name="shop", user_id="ann", session_id="s")
        given = await plugin.resume_input(session)
    return [event async for event in runner.run_async(**given)]


async def go(store, shop, prompt, if_unknown):
    def charge(amount: int):
        return shop.use("charge", amount, idempotency_key())

    def refund(amount: int):
        return shop.use("refund", amount, idempotency_key())

    tools = [charge, FunctionTool(refund, require_confirmation=True)]
    try:
        if prompt or await store.session(SESSION).status() != "idle":
            await turn(*runner_on(store, shop.reply, tools, if_unknown), prompt)
    except (RuntimeError, StaleSessionError) as error:  # Another process has the turn, or has had it.
        if isinstance(error, RuntimeError) and not isinstance(error.__cause__, AgentStateError):
            raise


DRIVERS = {"adk": go}
