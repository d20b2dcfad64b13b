"""Writing sessions out, in other formats and for people to read."""

from agentstate.exporting.files import export_file, export_folder
from agentstate.exporting.texts import ExportFormat, export_text

__all__ = ["ExportFormat", "export_file", "export_folder", "export_text"]
