"""Keep a Claude Agent SDK transcript in agentstate, and read it from both sides. It starts no agent.

python examples/claude_transcripts.py agents.db
"""

import asyncio
import sys
import uuid
from typing import Any

import claude_agent_sdk as sdk

import agentstate
from agentstate.integrations.claude import AgentStateTranscripts


async def main(location: str) -> None:
    """Append a line as the SDK would with `ClaudeAgentOptions(session_store=transcripts)`."""
    async with agentstate.connect(location) as store:
        transcripts = AgentStateTranscripts(store)
        key = sdk.SessionKey(project_key=sdk.project_key_for_directory("."), session_id=str(uuid.uuid4()))
        message = {"role": "user", "content": "Why does the build fail?"}
        line: Any = {"type": "user", "uuid": str(uuid.uuid4()), "message": message}
        await transcripts.append(key, [line])

        for info in await sdk.list_sessions_from_store(transcripts, directory="."):
            print(info.session_id, info.summary)
        print(await store.session(transcripts.session_id(key)).messages())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "agents.db"))
