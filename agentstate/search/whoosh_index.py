"""The default engine. whoosh is loaded by the first search that needs it."""

from agentstate.search.file_index import Engine, FileIndex


class WhooshIndex(FileIndex):
    """Search in pure Python. The index is kept with the store, or in the folder `path`."""

    _engine_name = "whoosh"

    def _new_engine(self, folder: str | None) -> Engine:
        from agentstate.search.whoosh_engine import WhooshEngine

        return WhooshEngine(folder)
