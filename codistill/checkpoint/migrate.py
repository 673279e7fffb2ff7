"""What the records of earlier releases lack, and what they hold that this one does not."""

from dataclasses import dataclass
from typing import Any

from codistill.options.fields import free

# A record that lacks one of these options was made by a release that behaved as this value says.
_ADDED_OPTIONS = {
    "lr_schedule": "polynomial",
    "ema_decay": 0.0,
    "embedding_lr_scale": 1.0,
    "diloco_bits": None,
    "diloco_reduce_scatter": False,
    "extra_masking": 0.0,
    "extra_masking_falls": "throughout",
    "fixed_shapes": False,
    "local_init": False,
}


@dataclass(frozen=True, kw_only=True)
class RemovedConfig:
    """Flags that the command of a stored run may still hold, and that now do nothing"""

    apex: bool = free(
        "the built-in --optimizer lamb and adam do the same maths", False, removed=True
    )
    peer_precision: str | None = free("peers compute at --precision", None, removed=True)


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A record's settings or options, as this release would have written them."""
    return _ADDED_OPTIONS | stored
