"""Codistillation for any training loop."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from codistill.errors import InputError
from codistill.exchange.logits import LogitExchange
from codistill.exchange.source import TargetSource, heads
from codistill.exchange.weights import WeightSwap
from codistill.losses import Divergence, Logits
from codistill.losses.fused import mean_divergence
from codistill.teams import Teams

Mode = Literal["none", "original", "logit"]
LossName = Literal["kl_divergence", "cross_entropy"]


class Codistiller:
    """Makes one team's model learn from its peers' predictions, after a burn-in.

        teams = codistill.split(2)
        model = DDP(model, process_group=teams.dp_group)
        co = codistill.Codistiller(model, teams, burnin_steps=1000, every=50)
        ...
        loss = task_loss + co.loss(logits, inputs)
        ...
        co.step()

    `loss`, `targets` and `step` communicate: every rank must call them, in the same order.

    Args:
        model: This team's replica, already on its device, in DDP or not.
        teams: From `split`. With one team there are no peers, and the loss is always zero.
        burnin_steps: Steps of independent training before distillation starts.
        every: Steps between weight swaps. The first swap comes when burn-in ends.
        mode: "original" swaps weights and runs the peers here. "logit" trades logits at every
            step, and needs the same batch in every team while `shares_batches(step)`.
        loss: "kl_divergence" is KL(own ‖ peers); "cross_entropy" is KL(peers ‖ own).
        weight: The factor on the divergence.
        temperature: Softens both sides. The divergence is multiplied by its square.
        peer_dropout: Run the peers in training mode.
        forward: How to get a peer's logits from `(peer, inputs)`. By default a mapping is
            passed as keywords, a tuple or list as arguments, and anything else as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        *,
        burnin_steps: int = 0,
        every: int = 50,
        mode: Mode = "original",
        loss: LossName = "kl_divergence",
        weight: float = 1.0,
        temperature: float = 1.0,
        peer_dropout: bool = False,
        forward: Callable[[nn.Module, Any], Any] | None = None,
    ) -> None:
        if mode not in ("none", "original", "logit"):
            raise InputError(f"mode must be 'none', 'original' or 'logit', not {mode!r}")
        if loss not in ("kl_divergence", "cross_entropy"):
            raise InputError(f"loss must be 'kl_divergence' or 'cross_entropy', not {loss!r}")
        if burnin_steps < 0 or every < 1:
            raise InputError(f"need burnin_steps >= 0 and every >= 1, not {burnin_steps}, {every}")
        model = _unwrap(model, teams)
        self._divergence = peer_divergence(loss, weight, temperature)
        self._burnin_steps = burnin_steps
        self._steps = 0
        self._source: TargetSource | None = None
        if teams.num_teams > 1 and mode == "original":
            self._source = WeightSwap(model, teams, every, peer_dropout, forward or _call)
        elif teams.num_teams > 1 and mode == "logit":
            self._source = LogitExchange(teams)

    @property
    def active(self) -> bool:
        """Whether the coming step distils."""
        return self._source is not None and self._steps >= self._burnin_steps

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to other teams since this object was made."""
        return self._source.bytes_sent if self._source else 0

    def shares_batches(self, step: int) -> bool:
        """Whether every team needs the same batch after `step` completed steps."""
        return isinstance(self._source, LogitExchange) and step >= self._burnin_steps

    def targets(self, outputs: Any, inputs: Any) -> dict[str, list[Logits]]:
        """For each head in `outputs`, the peers' logits: none during burn-in.

        This is for a loss of your own. A bare tensor is the head named "logits".
        """
        own = heads(outputs)
        peers = self._source.predictions(own, inputs) if self._source and self.active else []
        if any(not own.keys() <= peer.keys() for peer in peers):
            raise InputError(
                f"the outputs have heads {list(own)} but a peer returns {list(peers[0])}; "
                "use the model's own names, or pass forward= to Codistiller"
            )
        return {name: [peer[name] for peer in peers] for name in own}

    def loss(self, outputs: Any, inputs: Any, *, mask: Tensor | None = None) -> Tensor:
        """The weighted divergence, averaged over rows and summed over heads. Zero in burn-in.

        Args:
            outputs: The model's logits for `inputs`: a tensor, or a mapping or tuple of them.
            inputs: What the model was called with.
            mask: The rows that count, in each head of shape `[*mask.shape, classes]`.
        """
        own: dict[str, Any] = heads(outputs)
        total = torch.zeros((), device=next(iter(own.values())).device)
        if mask is not None and all(head.shape[:-1] != mask.shape for head in own.values()):
            raise InputError(f"a mask of shape {list(mask.shape)} fits the rows of no head")
        for name, peers in self.targets(own, inputs).items():
            if peers:
                logits: list[Any] = [own[name], *peers]
                if mask is not None and mask.shape == own[name].shape[:-1]:
                    logits = [tensor[mask.bool()] for tensor in logits]
                total = total + mean_divergence(logits[0], logits[1:], self._divergence)
        return total

    def step(self) -> None:
        """Call after each optimizer step, also one that a gradient scaler skipped."""
        self._steps += 1
        if self._source and self.active:
            self._source.advance(self._steps - self._burnin_steps)

    def state_dict(self) -> dict[str, Tensor]:
        """The step count and the stale peers. It is the same on every rank of a team."""
        held = self._source.state_dict() if self._source else {}
        return {"steps": torch.tensor(self._steps)} | {f"peer.{k}": v for k, v in held.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state["steps"])
        if self._source:
            held = {k.removeprefix("peer."): v for k, v in state.items() if k.startswith("peer.")}
            self._source.load_state_dict(held)


def peer_divergence(loss: LossName, weight: float, temperature: float) -> Divergence:
    return Divergence(weight, temperature, loss == "kl_divergence", drop_broken_targets=True)


def _unwrap(model: nn.Module, teams: Teams) -> nn.Module:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, DistributedDataParallel):
        return model
    if model.process_group.size() > teams.team_size:
        raise InputError(
            "the model's DDP wrapper spans several teams, which merges them into one; "
            "pass process_group=teams.dp_group to it"
        )
    return model.module


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
