"""The engine for large stores. tantivy is loaded by the first search that needs it."""

import importlib.util
import os

from agentstate.errors import Unsupported, install_hint
from agentstate.search.file_index import Engine, FileIndex


class TantivyIndex(FileIndex):
    """Search with tantivy, an extra. The index is kept with the store, or in the folder `path`."""

    _engine_name = "tantivy"

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if importlib.util.find_spec("tantivy") is None:
            raise Unsupported(f"TantivyIndex {install_hint('tantivy')}")
        super().__init__(path)

    def _new_engine(self, folder: str | None) -> Engine:
        from agentstate.search.tantivy_engine import TantivyEngine

        return TantivyEngine(folder)
