"""How the teams' predictions compare, from a few numbers for each masked token."""

import torch
import torch.distributed as dist
from torch import Tensor

from codistill.distributed.collectives import stack_from_ranks
from codistill.distributed.teams import Teams
from codistill.losses import VocabShard
from codistill.losses.sparse import argmax, log_probabilities, sample

_DRAWS = 4


class Agreement:
    """The ranks at one position in every team must `add` the same rows, in the same order."""

    def __init__(self, teams: Teams) -> None:
        self.teams = teams
        self.sums = torch.zeros(4, dtype=torch.float64)  # The rows, then each of the results.
        self.generator = torch.Generator().manual_seed(0)

    def add(self, logits: Tensor, labels: Tensor, columns: VocabShard) -> None:
        """A KL is a mean of log ratios, so each team names tokens drawn from its distribution."""
        group, count = self.teams.peer_group, self.teams.num_teams
        offsets = torch.rand(len(labels), generator=self.generator).to(logits.device)
        drawn = stack_from_ranks(
            sample(logits, _DRAWS, 1.0, columns, offsets)[0].int().cpu(), group
        )
        tokens = torch.cat((labels[:, None], *drawn.to(labels)), 1)
        own = argmax(logits, columns)[:, None], log_probabilities(logits, tokens, columns)
        everyones = stack_from_ranks(torch.cat(own, 1).cpu(), group).double()
        guesses, right, others = everyones[..., 0], everyones[..., 1], everyones[..., 2:]

        pairs = count * (count - 1)
        agreed = ((guesses[:, None] == guesses).sum() - guesses.numel()) / pairs
        scores = others.unflatten(2, (count, _DRAWS)).mean(3).sum(1)  # [judge, who drew]
        divergence = (scores.diagonal() - scores).sum() / pairs
        ensemble = -(right.logsumexp(0) - torch.tensor(count).log()).sum()
        self.sums += torch.stack((torch.tensor(len(labels)), agreed, divergence, ensemble))

    def results(self) -> dict[str, float]:
        dist.all_reduce(self.sums, group=self.teams.team_group)
        means = (self.sums[1:] / self.sums[0].clamp(min=1)).tolist()
        names = "eval_agreement", "eval_divergence", "eval_ensemble_loss"
        return dict(zip(names, means, strict=True))
