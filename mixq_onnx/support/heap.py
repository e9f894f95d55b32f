"""This module gives freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """Return the free pages of every thread's heap. glibc keeps those that lie below any block that is still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
