"""The options of parameter averaging."""

from dataclasses import dataclass

from codistill.utils.options import option


@dataclass(frozen=True, kw_only=True)
class DiLoCoConfig:
    """DiLoCo"""

    every: int = option(
        "the steps between DiLoCo's outer steps; 0 is off",
        0,
        least=0,
        flag="diloco_steps",
        common=True,
    )
    lr: float = option("the outer learning rate", 0.7, above=0, flag="diloco_lr")
    momentum: float = option("the outer momentum", 0.9, least=0, below=1, flag="diloco_momentum")
