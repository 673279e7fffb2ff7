"""The other teams, as one team sees them: the library's objects, made from the flags."""

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from codistill import Codistiller, DiLoCo, SharedFolder, Teams
from codistill.bert.base import Bert
from codistill.bert.batch import Batch
from codistill.bert.model import skeleton
from codistill.training.layout import Layout
from codistill.training.models import Models
from codistill.training.options import TrainOptions
from codistill.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class Partners:
    options: TrainOptions
    models: Models
    diloco_has_begun: bool = False

    @cached_property
    def common_heads(self) -> list[str]:
        first, *others = (skeleton(config).heads for config in set(self.models.configs))
        return [head for head in first if all(head in heads for heads in others)]

    @property
    def works_ahead(self) -> bool:
        return self.options.online_distillation == "overlap"

    def codistiller(self, model: Bert, layout: Layout, clock: Stopwatch) -> Codistiller:
        def peer_model(team: int) -> Bert:
            return layout.place(skeleton(self.models.configs[team]).to_empty(device="cpu"))

        def forward(peer: nn.Module, batch: Batch) -> Any:
            with clock("peer"):
                return peer(batch)

        settings = dataclasses.asdict(self.options.exchange)
        settings["folder"] = self._folder()
        return Codistiller(model, layout.teams, peer_model=peer_model, forward=forward, **settings)

    def diloco(self, model: Bert, teams: Teams) -> DiLoCo | None:
        options = self.options
        if not options.diloco_steps:
            return None
        return DiLoCo(
            model,
            teams,
            every=options.diloco_steps,
            lr=options.diloco_lr,
            momentum=options.diloco_momentum,
            init_sync=not self.diloco_has_begun,
        )

    def _folder(self) -> SharedFolder | None:
        options, vocabulary = self.options, self.models.vocabulary
        if options.exchange_dir is None or options.team_index is None:
            return None
        tokens = "\n".join(vocabulary.tokens if vocabulary else ())
        return SharedFolder(
            options.exchange_dir,
            options.team_index,
            options.team_count,
            max_staleness=options.max_staleness,
            tag=hashlib.sha256(tokens.encode()).hexdigest(),
        )
