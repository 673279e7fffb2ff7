"""Online codistillation. The names in `__all__` are the public API; the submodules are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codistill.api.functions import Run as Run
    from codistill.api.functions import distill as distill
    from codistill.api.functions import finetune as finetune
    from codistill.api.functions import prepare as prepare
    from codistill.api.functions import train as train
    from codistill.api.hf_trainer import attach as attach
    from codistill.codistillation.codistiller import Codistiller as Codistiller
    from codistill.codistillation.folder import SharedFolder as SharedFolder
    from codistill.distributed.collectives import flat_dist_call as flat_dist_call
    from codistill.distributed.teams import Teams as Teams
    from codistill.distributed.teams import split as split
    from codistill.losses import fused_kd_loss as fused_kd_loss
    from codistill.losses import kd_loss as kd_loss
    from codistill.sync.diloco import DiLoCo as DiLoCo
    from codistill.sync.streaming import StreamingDiLoCo as StreamingDiLoCo

_HOMES = {
    "Codistiller": "codistillation.codistiller",
    "DiLoCo": "sync.diloco",
    "Run": "api.functions",
    "SharedFolder": "codistillation.folder",
    "StreamingDiLoCo": "sync.streaming",
    "Teams": "distributed.teams",
    "attach": "api.hf_trainer",
    "distill": "api.functions",
    "finetune": "api.functions",
    "flat_dist_call": "distributed.collectives",
    "fused_kd_loss": "losses",
    "kd_loss": "losses",
    "prepare": "api.functions",
    "split": "distributed.teams",
    "train": "api.functions",
}
__all__ = list(_HOMES)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help`, `prepare` and its workers never load torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'codistill' has no attribute {name!r}")
    return getattr(import_module(f"codistill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
