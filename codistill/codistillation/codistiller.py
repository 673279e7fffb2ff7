"""Codistillation for any training loop."""

import copy
import re
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from codistill.codistillation.config import DistillConfig, LossName, Mode, Topology
from codistill.codistillation.exchange import Exchange, heads
from codistill.codistillation.folder import FolderSwap, SharedFolder
from codistill.codistillation.logits import LogitExchange
from codistill.codistillation.peers import Forward, Peers
from codistill.codistillation.source import TargetSource
from codistill.codistillation.weights import WeightSwap
from codistill.comm.formats import Payload, WeightFormat
from codistill.distributed.teams import Teams, check_unmerged, unwrap
from codistill.errors import InputError
from codistill.losses import Divergence, Term, head_loss
from codistill.options.fields import build, checked, fields
from codistill.options.layers import COMMAND_LINE, Layer, Settings


class Codistiller(TargetSource):
    """Makes one team's model learn from its peers' predictions, after a burn-in.

        teams = codistill.split(2)
        model = DDP(model, process_group=teams.dp_group)
        co = codistill.Codistiller(model, teams, burnin_steps=1000, every=50)
        ...
        loss = task_loss + co.loss(logits, inputs)
        ...
        co.step()

    `loss`, `targets`, `step` and `load_state_dict` communicate: every rank must call them, in
    the same order.

    Args:
        model: This team's replica, already on its device, in DDP or not.
        teams: From `split`. With one team and no `folder`, the loss is always zero.
        burnin_steps: Steps of independent training before distillation starts.
        every: Steps between weight swaps. The first leaves when burn-in ends.
        mode: "weights" (or "original") swaps weights and runs the peers here. "overlap" sends
            them in the background. "logit" exchanges logits at every step, and needs the same
            batch in every team while `shares_batches(step)`.
        loss: "reverse_kl" (or "kl_divergence") is KL(own ‖ peers). "forward_kl" (or
            "cross_entropy") is KL(peers ‖ own), and the default.
        weight: The factor on the divergence.
        temperature: Softens both sides. The divergence is multiplied by its square.
        peer_dropout: Run the peers in training mode.
        forward: How to get a peer's logits from `(peer, inputs)`. By default a mapping is
            passed as keywords, a tuple or list as arguments, and anything else as it is.
        topology: Learn from "all" the other teams, or in a "ring" from the next one only.
        weight_format: How matrices travel. The default is "bf16" in "overlap", else "fp32".
        delay: In "overlap", the steps from sending weights to using them: half of `every`
            by default.
        pull: Only for going on with a run that an earlier release began with it. To average
            the teams' weights, use `DiLoCo`.
        payload: In "logit", send "dense" logits, the "topk" and their tail, or "sampled" tokens.
        payload_size: The tokens for each row of a compact payload.
        peer_model: Builds a model like that of the team with this number, on this device. Give
            it when teams differ, or when `model` cannot be deep-copied, as under FSDP.
        folder: Swap weights with other jobs through this folder. `teams` is then `split(1)`.
        published: A model like `model`, such as its moving average, whose weights the peers get
            in its place.
    """

    def __init__(
        self,
        model: nn.Module,
        teams: Teams,
        *,
        burnin_steps: int = 0,
        every: int = 50,
        mode: Mode | Literal["weights"] = "original",
        loss: LossName | Literal["forward_kl", "reverse_kl"] | None = None,
        weight: float = 1.0,
        temperature: float = 1.0,
        peer_dropout: bool = False,
        forward: Forward | None = None,
        topology: Topology = "all",
        weight_format: WeightFormat | None = None,
        delay: int | None = None,
        pull: float = 0.0,
        payload: Payload = "dense",
        payload_size: int | None = None,
        peer_model: Callable[[int], nn.Module] | None = None,
        folder: SharedFolder | None = None,
        published: nn.Module | None = None,
    ) -> None:
        self._config = config = _as_config(locals())
        if config.family:
            raise InputError("only the trainer can run a family; use the mode logit")
        if folder and teams.num_teams > 1:
            raise InputError("with a folder each job is one team; pass teams=codistill.split(1)")
        if published is not None and pull:
            raise InputError("pull compares the weights that it moves; leave published out")
        model = unwrap(model, teams)
        self._check_once = cache(partial(check_unmerged, model, teams))
        self._divergence = Divergence(weight, temperature, config.reverse, drop_broken_targets=True)
        self._steps = 0
        self._exchange: Exchange | None = None
        place = folder or teams
        if place.num_teams > 1 and config.exchanges_logits:
            self._exchange = LogitExchange(teams, config)
        elif place.num_teams > 1 and config.swaps_weights:
            models = {
                team: peer_model(team) if peer_model else copy.deepcopy(model)
                for team in config.peers_of(place.team, place.num_teams)
            }
            peers = Peers(models, teams, forward or _call, peer_dropout)
            parts = model, model if published is None else published, peers, config
            self._exchange = FolderSwap(*parts, folder) if folder else WeightSwap(*parts)

    @property
    def active(self) -> bool:
        """Whether there are peers, and burn-in is over."""
        return self._exchange is not None and self._steps >= self._config.burnin_steps

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to other teams since this object was made."""
        return self._exchange.bytes_sent if self._exchange else 0

    def shares_batches(self, step: int) -> bool:
        """Whether every team needs the same batch after `step` completed steps."""
        return self._exchange is not None and self._config.shares_batches(step)

    def report(self) -> dict[str, float]:
        """With a `folder`: `peers_in_use`, and in `peer_age` our steps since the oldest came."""
        return self._exchange.report(self._steps) if self._exchange and self.active else {}

    def targets(self, outputs: Any, inputs: Any) -> dict[str, list[Any]]:
        """For each head in `outputs`, the peers' logits: none until some have arrived.

        This is for a loss of your own. A bare tensor is the head named "logits". A compact
        payload arrives as an object with `tokens` and `probabilities`, each `[rows, k]`, and
        for "topk" the `tail`'s mass.
        """
        own, exchange = heads(outputs), self._exchange
        peers = exchange.predictions(self._steps, own, inputs) if exchange and self.active else []
        if any(not own.keys() <= peer.keys() for peer in peers):
            raise InputError(
                f"the outputs have heads {list(own)} but a peer returns {list(peers[0])}; "
                "use the model's own names, or pass forward= to Codistiller"
            )
        return {name: [peer[name] for peer in peers] for name in own}

    def settle(self, inputs: Any, outputs: Callable[[], Any]) -> Hashable:
        if not (self._exchange and self.active):
            return False
        return self._exchange.settle(self._steps, outputs, inputs)

    def loss(self, outputs: Any, inputs: Any, *, mask: Tensor | None = None) -> Tensor:
        """The weighted divergence, averaged over rows and summed over heads. Zero in burn-in.

        Args:
            outputs: The model's logits for `inputs`: a tensor, or a mapping or tuple of them.
            inputs: What the model was called with.
            mask: The rows that count, in each head of shape `[*mask.shape, classes]`.
        """
        self._check_once()
        own: dict[str, Any] = heads(outputs)
        if any(isinstance(head, DTensor) for head in own.values()):
            raise InputError("for sharded logits, give `targets` to `codistill.kd_loss` yourself")
        if mask is not None and all(head.shape[:-1] != mask.shape for head in own.values()):
            raise InputError(f"a mask of shape {list(mask.shape)} fits the rows of no head")
        total = torch.zeros((), device=next(iter(own.values())).device)
        if not self.active:
            return total

        def counted(name: str, logits: Tensor) -> Tensor:
            if logits.shape != own[name].shape:
                raise InputError(
                    f"our {name} are {list(own[name].shape)} but a peer's are {list(logits.shape)}"
                )
            masked = mask is not None and mask.shape == logits.shape[:-1]
            return logits[mask.bool()] if mask is not None and masked else logits.flatten(0, -2)

        rows = {name: counted(name, head) for name, head in own.items()}
        for name, peers in self.targets(rows, inputs).items():
            if self._config.swaps_weights:  # Traded logits were cut down before they left.
                peers = [counted(name, peer) for peer in peers]
            if peers:
                scale = 1 / max(1, len(rows[name]))
                total = total + head_loss(rows[name], [Term(peers, self._divergence)], scale).total
        return total

    def prefetch(self, next_inputs: Any, *, during: Tensor) -> None:
        """Run the peers on the next step's inputs while this step's gradients are reduced.

        Call it under the forward pass's autocast, before `during.backward()`. The result is
        used if the next `loss` gets the very same object, and is the same as without this.
        """
        exchange, step, kind = self._exchange, self._steps + 1, during.device.type
        if exchange is None or not self.active or not during.requires_grad:
            return
        kind = kind if torch.amp.is_autocast_available(kind) else "cpu"
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def work_ahead() -> None:
            with torch.autocast(kind, *autocast):
                exchange.work_ahead(step, next_inputs)

        # Callbacks run in order once every gradient is computed. DDP queues its wait last.
        engine: Any = torch.autograd.Variable._execution_engine
        during.register_hook(lambda _: engine.queue_callback(work_ahead))

    def step(self) -> None:
        """Call after each optimizer step, also one that a gradient scaler skipped."""
        self._check_once()
        self._steps += 1
        if self._exchange:
            self._exchange.advance(self._steps)

    def state_dict(self) -> dict[str, Tensor]:
        """The step count, the stale peers and any swap in flight.

        Save that of each team's first rank. Every rank of the team can load it.
        """
        held = self._exchange.state_dict() if self._exchange else {}
        return {"steps": torch.tensor(self._steps)} | {f"peer.{k}": v for k, v in held.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state["steps"])
        if self._exchange:
            held = {k.removeprefix("peer."): v for k, v in state.items() if k.startswith("peer.")}
            self._exchange.load_state_dict(held)


def _as_config(arguments: dict[str, Any]) -> DistillConfig:
    """The trainer's checks, whose messages then name arguments in place of flags."""
    known, given = fields(DistillConfig), {}
    if folder := arguments.pop("folder"):
        given = {"exchange_dir": folder.path, "team_index": folder.team}
    for flag, field in known.items():
        if (value := arguments.get(field.name)) is not None:
            try:
                given[flag] = checked(field, value)
            except InputError as error:
                raise InputError(f"{field.name} {error}") from None
    try:
        Settings(DistillConfig, [Layer(COMMAND_LINE, given)]).drop_idle(lambda _: None)
        return build(DistillConfig, given | {"max_staleness": folder and folder.max_staleness})
    except InputError as error:
        raise InputError(re.sub(r"--(\w+)", lambda flag: known[flag[1]].name, str(error))) from None


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
