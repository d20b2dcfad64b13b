"""Durable state for LLM agents: sessions, checkpoints, pause and resume, search and compaction."""

from typing import TYPE_CHECKING

from agentstate._lazy import lazy_names

if TYPE_CHECKING:
    from agentstate.backends.base import Changes, Leases
    from agentstate.builtin_stores import (
        BlockingSessionStore,
        JsonlSessionStore,
        MemorySessionStore,
        PostgresSessionStore,
        SqliteSessionStore,
        connect,
    )
    from agentstate.checkpoints.files import FileCheckpointStore
    from agentstate.compaction.compactor import CompactionResult, Summarizer, SummarizingCompactor
    from agentstate.context.agent_tool import AgentTool
    from agentstate.context.valid import Repair, View, valid_view
    from agentstate.errors import (
        AgentStateError,
        BudgetTooSmall,
        CheckpointNotFound,
        CorruptCheckpoint,
        CorruptSession,
        EncryptionError,
        FormatError,
        InvalidValue,
        NotPaused,
        RunCancelled,
        RunPaused,
        RunSuperseded,
        SequenceConflict,
        SessionBusy,
        SessionNotFound,
        SessionPaused,
        StorageError,
        StoreBusy,
        Unsupported,
        VersionError,
    )
    from agentstate.log.base import Capabilities
    from agentstate.log.checks import OnError, OnProgress
    from agentstate.log.cipher import generate_key
    from agentstate.log.migration import SessionMigrator
    from agentstate.log.redactor import Redactor
    from agentstate.maintenance.copy import CopyResult
    from agentstate.maintenance.erase import PruneResult
    from agentstate.maintenance.repair import SalvagedSession
    from agentstate.memory.items import MemoryItem
    from agentstate.memory.memory import Memory
    from agentstate.records.base import now_utc
    from agentstate.records.checkpoints import (
        Interrupt,
        ResumableExportOptions,
        ResumableState,
        SessionSnapshot,
    )
    from agentstate.records.damage import DamageReport, Fault, Lost, VerifyResult
    from agentstate.records.entries import (
        Compaction,
        Custom,
        Label,
        Message,
        ModelChange,
        Rewind,
        Role,
        SessionEntry,
        State,
        Stub,
        ThinkingLevelChange,
        UnknownEntry,
        Usage,
        UsageTotals,
    )
    from agentstate.records.meta import LoadedSession, LoadOptions, SessionMeta, format_session_id
    from agentstate.records.parts import (
        File,
        Image,
        Part,
        RedactedThinking,
        Text,
        Thinking,
        ToolCall,
        ToolResult,
        UnknownPart,
    )
    from agentstate.records.pause import (
        CallStatus,
        InterruptState,
        ModelSnapshot,
        PausedExecutionState,
        PendingToolCall,
        RequestSource,
        RunStatus,
        RunSummary,
        ToolCallRecord,
    )
    from agentstate.records.runs import Checkpoint, RunMark, SessionEvent, StreamChunk, ToolStep
    from agentstate.runs.calls import IfUnknown
    from agentstate.runs.run import ResumeWarning, Run
    from agentstate.runs.tool_journal import JournalCall, ToolJournal
    from agentstate.search.file_index import TantivyIndex, WhooshIndex
    from agentstate.search.hits import SessionHit
    from agentstate.search.index import SearchIndex
    from agentstate.search.options import SessionSearchOptions
    from agentstate.session import Session
    from agentstate.stores import SessionStore
    from agentstate.sync import (
        SyncCheckpointStore,
        SyncMemory,
        SyncRun,
        SyncSession,
        SyncSessionStore,
    )
else:
    __getattr__, __dir__ = lazy_names(
        globals(),
        {
            "backends.base": "Changes Leases",
            "builtin_stores": (
                "BlockingSessionStore JsonlSessionStore MemorySessionStore PostgresSessionStore "
                "SqliteSessionStore connect"
            ),
            "checkpoints.files": "FileCheckpointStore",
            "compaction.compactor": "CompactionResult Summarizer SummarizingCompactor",
            "context.agent_tool": "AgentTool",
            "context.valid": "Repair View valid_view",
            "errors": (
                "AgentStateError BudgetTooSmall CheckpointNotFound CorruptCheckpoint CorruptSession FormatError "
                "EncryptionError InvalidValue NotPaused RunCancelled RunPaused RunSuperseded SequenceConflict "
                "SessionBusy SessionNotFound SessionPaused StorageError StoreBusy Unsupported VersionError"
            ),
            "log.base": "Capabilities",
            "log.checks": "OnError OnProgress",
            "log.cipher": "generate_key",
            "log.migration": "SessionMigrator",
            "log.redactor": "Redactor",
            "maintenance.copy": "CopyResult",
            "maintenance.erase": "PruneResult",
            "maintenance.repair": "SalvagedSession",
            "memory.items": "MemoryItem",
            "memory.memory": "Memory",
            "records.base": "now_utc",
            "records.checkpoints": "Interrupt ResumableExportOptions ResumableState SessionSnapshot",
            "records.damage": "DamageReport Fault Lost VerifyResult",
            "records.entries": (
                "Compaction Custom Label Message ModelChange Rewind Role SessionEntry State Stub "
                "ThinkingLevelChange UnknownEntry Usage UsageTotals"
            ),
            "records.meta": "LoadedSession LoadOptions SessionMeta format_session_id",
            "records.parts": "File Image Part RedactedThinking Text Thinking ToolCall ToolResult UnknownPart",
            "records.pause": (
                "CallStatus InterruptState ModelSnapshot PausedExecutionState PendingToolCall RequestSource "
                "RunStatus RunSummary ToolCallRecord"
            ),
            "records.runs": "Checkpoint RunMark SessionEvent StreamChunk ToolStep",
            "runs.calls": "IfUnknown",
            "runs.run": "ResumeWarning Run",
            "runs.tool_journal": "JournalCall ToolJournal",
            "search.file_index": "TantivyIndex WhooshIndex",
            "search.hits": "SessionHit",
            "search.index": "SearchIndex",
            "search.options": "SessionSearchOptions",
            "session": "Session",
            "stores": "SessionStore",
            "sync": "SyncCheckpointStore SyncMemory SyncRun SyncSession SyncSessionStore",
        },
    )

__all__ = [
    "AgentStateError",
    "AgentTool",
    "BlockingSessionStore",
    "BudgetTooSmall",
    "CallStatus",
    "Capabilities",
    "Changes",
    "Checkpoint",
    "CheckpointNotFound",
    "Compaction",
    "CompactionResult",
    "CopyResult",
    "CorruptCheckpoint",
    "CorruptSession",
    "Custom",
    "DamageReport",
    "EncryptionError",
    "Fault",
    "File",
    "FileCheckpointStore",
    "FormatError",
    "IfUnknown",
    "Image",
    "Interrupt",
    "InterruptState",
    "InvalidValue",
    "JournalCall",
    "JsonlSessionStore",
    "Label",
    "Leases",
    "LoadOptions",
    "LoadedSession",
    "Lost",
    "Memory",
    "MemoryItem",
    "MemorySessionStore",
    "Message",
    "ModelChange",
    "ModelSnapshot",
    "NotPaused",
    "OnError",
    "OnProgress",
    "Part",
    "PausedExecutionState",
    "PendingToolCall",
    "PostgresSessionStore",
    "PruneResult",
    "RedactedThinking",
    "Redactor",
    "Repair",
    "RequestSource",
    "ResumableExportOptions",
    "ResumableState",
    "ResumeWarning",
    "Rewind",
    "Role",
    "Run",
    "RunCancelled",
    "RunMark",
    "RunPaused",
    "RunStatus",
    "RunSummary",
    "RunSuperseded",
    "SalvagedSession",
    "SearchIndex",
    "SequenceConflict",
    "Session",
    "SessionBusy",
    "SessionEntry",
    "SessionEvent",
    "SessionHit",
    "SessionMeta",
    "SessionMigrator",
    "SessionNotFound",
    "SessionPaused",
    "SessionSearchOptions",
    "SessionSnapshot",
    "SessionStore",
    "SqliteSessionStore",
    "State",
    "StorageError",
    "StoreBusy",
    "StreamChunk",
    "Stub",
    "Summarizer",
    "SummarizingCompactor",
    "SyncCheckpointStore",
    "SyncMemory",
    "SyncRun",
    "SyncSession",
    "SyncSessionStore",
    "TantivyIndex",
    "Text",
    "Thinking",
    "ThinkingLevelChange",
    "ToolCall",
    "ToolCallRecord",
    "ToolJournal",
    "ToolResult",
    "ToolStep",
    "UnknownEntry",
    "UnknownPart",
    "Unsupported",
    "Usage",
    "UsageTotals",
    "VerifyResult",
    "VersionError",
    "View",
    "WhooshIndex",
    "connect",
    "format_session_id",
    "generate_key",
    "now_utc",
    "valid_view",
]
