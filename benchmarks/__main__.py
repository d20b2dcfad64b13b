"""`python -m benchmarks SUITE [OPTIONS]`. A suite is a module of this package with a `main(argv)`."""

import argparse
import importlib

SUITES = {
    "retention": "what compaction keeps of the values that an agent goes on to use",
    "store": "appends, loads and concurrent writers, beside the OpenAI Agents SDK's SQLiteSession",
    "checkpoints": "the disk that a checkpoint at every turn takes",
    "growth": "what calls cost at 100,000 entries, over their cost at 1,000",
    "bounds": "peak memory on a huge session, and the longest stall of the event loop on a long one",
    "streaming": "how soon streamed text is on disk, and in how many writes",
    "search": "indexing and query speed, beside plain whoosh and SQLite FTS5",
    "search_quality": "how often search finds the turns that answer a question",
    "postgres": "PostgreSQL beside SQLAlchemySession, and at 100,000 sessions",
    "langgraph": "disk and time a turn of a LangGraph thread, beside its own SQLite saver",
}


def main() -> None:
    """Hand the arguments to a suite. Only that suite, and what it needs, is imported."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "suite", choices=SUITES, help="; ".join(f"{name}: {about}" for name, about in SUITES.items())
    )
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see SUITE --help")
    arguments = parser.parse_args()
    importlib.import_module(f"benchmarks.{arguments.suite}").main(arguments.options)


if __name__ == "__main__":
    main()
