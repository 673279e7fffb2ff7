"""Where this machine keeps what can be downloaded or built again."""

import hashlib
import os
import re
from pathlib import Path

from codistill.storage.urls import Location

CACHE_VARIABLE = "CODISTILL_CACHE"


def cache_folder() -> Path:
    general = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or Path(general, "codistill"))


def folder_name(url: Location) -> str:
    """One that a person can recognise, and that no other URL has."""
    words = re.sub(r"[^A-Za-z0-9.]+", "-", str(url).partition("://")[2])[-80:].strip("-.")
    return f"{words}-{hashlib.sha256(str(url).encode()).hexdigest()[:12]}"
