"""Some of a job's data, from which its traffic and its time are calculated."""

from contextlib import closing
from typing import NamedTuple, Self

import numpy as np

from codistill.data.loader import Request
from codistill.models.batch import Batch
from codistill.models.build import parameter_count
from codistill.models.config import BertConfig
from codistill.models.flops import training_flops
from codistill.spec.run import RunSpec

_STAGES, _MOST_SAMPLES, _MOST_TOKENS = 8, 128, 1 << 15


class DataSample(NamedTuple):
    """Its figures are the means for one step of a team."""

    batches: list[Batch]
    """They are masked as at even intervals through the phase."""
    steps: float
    """How many steps they would fill."""

    @classmethod
    def read(cls, spec: RunSpec) -> Self:
        config, batches = spec.config, []
        count = min(_MOST_SAMPLES, _MOST_TOKENS // spec.data.max_length + 1)
        with closing(spec.samples()) as source:
            for n in range(_STAGES):
                step = int(config.schedule.max_steps * (n + 0.5) / _STAGES)
                request = Request(0, n * count, count, extra_masking=config.extra_masking_at(step))
                batches.append(Batch.pack(*source.read(request)))
        return cls(batches, _STAGES * count / config.data.train_batch_size)

    @property
    def shape(self) -> np.ndarray:
        """The predictions, sequences and tokens."""
        return np.sum([batch.shape for batch in self.batches], 0) / self.steps

    def flops(self, model: BertConfig) -> float:
        if not model.unpadded:
            return 6 * parameter_count(model) * self.shape[-1]
        return sum(training_flops(model, batch) for batch in self.batches) / self.steps
