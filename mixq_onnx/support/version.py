"""The release's version. It is stated only here: pyproject.toml reads it, and every output records it."""

VERSION = "0.2.0"

WRITTEN_BY = {"mixq_version": VERSION}
"""The field that every JSON output has. Its "version" is that of the format, which changes far less often."""
