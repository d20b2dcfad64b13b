"""Sessions, stored approvals and recorded tools for the OpenAI Agents SDK."""

from agentstate.integrations._extras import requires

with requires("openai-agents"):
    from agentstate.integrations.openai_agents._effects import ToolEffect
    from agentstate.integrations.openai_agents._session import AgentStateSession
    from agentstate.integrations.openai_agents._tools import idempotency_key, recorded

__all__ = ["AgentStateSession", "ToolEffect", "idempotency_key", "recorded"]
