"""What every source of targets provides."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from codistill.errors import InputError
from codistill.losses import Logits, Projection

Heads = dict[str, Logits]
"""One model's logits, by the name of the head."""


class TargetSource(Protocol):
    bytes_sent: int
    """What this rank has sent to other teams."""

    def predictions(self, own: Heads, inputs: Any) -> list[Heads]:
        """Each peer's logits for `inputs`, on which this model produced `own`."""

    def advance(self, steps_since_burnin: int) -> None:
        """Called after each step from the one that ends burn-in, which passes 0."""

    def state_dict(self) -> dict[str, Tensor]:
        """What has been received and is still in use."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...


def heads(outputs: Any) -> Heads:
    """Find the logits in a model's output: a tensor, or a mapping or tuple that holds some."""
    if isinstance(outputs, Tensor | Projection):
        outputs = {"logits": outputs}
    elif isinstance(outputs, tuple | list):
        outputs = dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    found = {
        str(name): value
        for name, value in (outputs.items() if isinstance(outputs, Mapping) else ())
        if isinstance(value, Tensor | Projection) and len(value.shape) >= 2
    }
    if not found:
        raise InputError("expected logits: a [..., classes] tensor, or a mapping or tuple of them")
    return found
