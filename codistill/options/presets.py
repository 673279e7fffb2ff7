"""The recipes and model configs that come with the package."""

import os
from pathlib import Path

from codistill.errors import InputError


def folder() -> Path:
    """A checkout keeps the presets in bert/, which a build copies into the package."""
    package = Path(__file__).parents[1]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "bert"


def find_preset(path: Path, suffix: str, flag: str) -> Path:
    """`path` if it is a file, else the preset of that name."""
    if path.is_file():
        return path
    presets = sorted(folder().glob(f"*{suffix}"))
    for preset in presets:
        if str(path) in (preset.stem, preset.name, f"bert/{preset.name}"):
            return preset
    names = ", ".join(preset.stem for preset in presets)
    raise InputError(f"{flag} {path} is neither a file nor one of the presets: {names}")


def listed_paths(path: Path) -> list[Path]:
    """The paths between commas, unless the whole is a file's name."""
    if path.is_file():
        return [path]
    return [Path(os.path.expanduser(name.strip())) for name in str(path).split(",")]
