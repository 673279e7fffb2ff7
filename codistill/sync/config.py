"""The options of parameter averaging."""

from dataclasses import dataclass

from codistill.utils.errors import InputError
from codistill.utils.options import changed, option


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
    bits: int | None = option(
        "compress each value to 1, 2 or 4 bits, and send it in the background",
        None,
        flag="diloco_bits",
    )
    density: float = option(
        "send only this share of the values, the largest",
        1.0,
        above=0,
        most=1,
        flag="diloco_density",
    )
    fragments: int = option(
        "send the model in this many parts, which take turns", 1, least=1, flag="diloco_fragments"
    )
    delay: int | None = option(
        "the steps until a fragment is applied (default: until the next one leaves)",
        None,
        least=0,
        flag="diloco_delay",
    )

    def __post_init__(self) -> None:
        if self.bits not in (None, 1, 2, 4):
            raise InputError(f"--diloco_bits must be 1, 2 or 4, not {self.bits}")
        if self.bits and not self.every:
            raise InputError("--diloco_bits applies only with --diloco_steps")
        for flag, value in changed(self).items():
            if flag in ("diloco_density", "diloco_fragments", "diloco_delay") and not self.bits:
                raise InputError(f"--{flag} applies only with --diloco_bits")
            if flag in ("diloco_fragments", "diloco_delay") and value > self.every:
                raise InputError(f"--{flag} {value} must be at most --diloco_steps {self.every}")
