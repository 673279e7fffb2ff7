"""The recipes and model configs that come with the package."""

from pathlib import Path

from codistill.utils.errors import InputError


def find_preset(path: Path, suffix: str, flag: str) -> Path:
    """`path` if it is a file, else the preset of that name."""
    if path.is_file():
        return path
    package = Path(__file__).parents[1]
    built = package / "presets"  # A checkout keeps them in bert/, which a build copies here.
    presets = sorted((built if built.is_dir() else package.parent / "bert").glob(f"*{suffix}"))
    for preset in presets:
        if str(path) in (preset.stem, preset.name, f"bert/{preset.name}"):
            return preset
    names = ", ".join(preset.stem for preset in presets)
    raise InputError(f"{flag} {path} is neither a file nor one of the presets: {names}")


def listed_paths(path: Path) -> list[Path]:
    """The paths between commas, unless the whole is a file's name."""
    return (
        [path] if path.is_file() else [Path(p.strip()).expanduser() for p in str(path).split(",")]
    )
