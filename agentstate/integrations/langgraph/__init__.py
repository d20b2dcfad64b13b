"""A LangGraph checkpointer: `builder.compile(checkpointer=AgentStateSaver(store))`."""

from agentstate.integrations._extras import requires

with requires("langgraph"):
    from agentstate.integrations.langgraph._saver import AgentStateSaver

__all__ = ["AgentStateSaver"]
