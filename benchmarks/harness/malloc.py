"""Makes glibc's malloc retain freed pages, so that a candidate's time does not depend on earlier deallocations."""

import os
import platform
import sys

# Only the main arena can allocate an array of any size without `mmap`. The threshold disables heap trimming.
_MALLOC_VARIABLES = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def is_page_retention_enabled() -> bool:
    return _is_glibc() and _MALLOC_VARIABLES.items() <= os.environ.items()


def get_default_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _MALLOC_VARIABLES}


def enable_page_retention() -> None:
    """Re-executes the process if needed, since glibc reads the variables at startup. Child processes inherit them."""
    if _is_glibc() and not is_page_retention_enabled():
        os.execve(sys.executable, sys.orig_argv, os.environ | _MALLOC_VARIABLES)
