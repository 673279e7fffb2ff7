"""Online codistillation. The names in `__all__` are the public API; the submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codistill.collectives import flat_dist_call
    from codistill.diloco import DiLoCo
    from codistill.exchange import Codistiller, SharedFolder
    from codistill.losses import fused_kd_loss, kd_loss
    from codistill.teams import Teams, split

__version__ = "0.1.0"
__all__ = [
    "Codistiller",
    "DiLoCo",
    "SharedFolder",
    "Teams",
    "flat_dist_call",
    "fused_kd_loss",
    "kd_loss",
    "split",
]

_HOMES = {
    "Codistiller": "exchange",
    "DiLoCo": "diloco",
    "SharedFolder": "exchange",
    "Teams": "teams",
    "flat_dist_call": "collectives",
    "fused_kd_loss": "losses",
    "kd_loss": "losses",
    "split": "teams",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `codistill prepare` and its workers never load torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'codistill' has no attribute {name!r}")
    return getattr(import_module(f"codistill.{_HOMES[name]}"), name)
