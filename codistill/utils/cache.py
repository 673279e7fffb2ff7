"""Where this machine keeps what can be downloaded or built again."""

import os
from pathlib import Path

CACHE_VARIABLE = "CODISTILL_CACHE"


def cache_folder() -> Path:
    general = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or Path(general, "codistill"))
