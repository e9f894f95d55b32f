"""This module tells the user what was chosen for them, such as a table's column or a repository's variant."""

import logging

CHOICE = "is_choice"
"""The attribute that marks such a log record, which the command shows as a note and not as a warning."""


def announce(message: str) -> None:
    """Log the choice at the level that Python shows by default."""
    logging.getLogger("mixq_onnx").warning("%s", message, extra={CHOICE: True})
