"""What the records of earlier releases lack, and what they hold that this one does not."""

from dataclasses import dataclass
from typing import Any

from codistill.options.fields import fields, free
from codistill.sync.config import DiLoCoConfig

# A record that lacks one of these options was made by a release that behaved as this value says.
_ADDED_OPTIONS = {
    "lr_schedule": "polynomial",
    "ema_decay": 0.0,
    "embedding_lr_scale": 1.0,
    "extra_masking": 0.0,
    "extra_masking_falls": "throughout",
    "local_init": False,
} | {  # Each later way of averaging is off by default.
    name: field.default
    for name, field in fields(DiLoCoConfig).items()
    if name not in ("diloco_steps", "diloco_lr", "diloco_momentum")
}


@dataclass(frozen=True, kw_only=True)
class RemovedConfig:
    """Flags that the command of a stored run may still hold, and that now do nothing"""

    apex: bool = free(
        "the built-in --optimizer lamb and adam do the same maths", False, removed=True
    )
    fixed_shapes: bool = free(
        "--compile pads every batch to one of a few shapes", False, removed=True
    )
    peer_precision: str | None = free("peers compute at --precision", None, removed=True)


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A record's settings or options, as this release would have written them."""
    return _ADDED_OPTIONS | stored
