"""The bytes that a team sends to the others, as `cross_team_bytes` will count them."""

from collections.abc import Iterator
from typing import NamedTuple

from codistill.comm.codec import encoded_size
from codistill.comm.payloads import default_tokens, row_bytes
from codistill.config import TrainConfig
from codistill.models.build import build_meta_model, parameter_count
from codistill.optim.precision import DTYPES
from codistill.plan.sample import DataSample
from codistill.spec.averaging import choose_averaging
from codistill.spec.run import RunSpec
from codistill.sync.base import Sending

_CHECKSUM_BYTES = 8


class Messages(NamedTuple):
    times: int
    size: float
    """The bytes that leave the team each time."""
    steps_in_flight: float = 0
    """The steps that go on while one travels."""


def team_traffic(spec: RunSpec, config: TrainConfig, sample: DataSample) -> Iterator[Messages]:
    """What the job's first team would send in the rest of the phase, by `config`'s method."""
    start, last = spec.resume.state.step, spec.last_step
    for first, every, size, steps_in_flight in _sendings(spec, config, sample):
        behind, in_all = (max(0, (step - first) // every + 1) for step in (start, last))
        yield Messages(max(0, in_all - behind), size, steps_in_flight)


def _sendings(spec: RunSpec, config: TrainConfig, sample: DataSample) -> Iterator[Sending]:
    team, distill = config.job_teams[0], config.distill
    model = spec.models.configs[team]
    listeners = 1 if distill.folder else len(distill.peers_of(team, config.num_teams))
    if distill.swaps_weights:
        size = encoded_size(build_meta_model(model), distill.wire_format) * listeners
        flight = distill.every if distill.folder else distill.steps_in_flight
        yield Sending(distill.burnin_steps, distill.every, size, flight)
        if not distill.burnin_steps:  # The first swap leaves during step 1, and not before it.
            yield Sending(1, spec.last_step, size, flight)
    if distill.exchanges_logits:
        size = round(_logit_bytes(spec, config, sample)) * listeners
        yield Sending(distill.burnin_steps + 1, 1, size)
    if averaging := choose_averaging(config):
        yield from averaging.traffic(parameter_count(model))


def _logit_bytes(spec: RunSpec, config: TrainConfig, sample: DataSample) -> float:
    distill, classes, data = config.distill, spec.models.vocab_size, config.data
    width = DTYPES[spec.precision].itemsize
    row = classes * width
    if distill.compact:
        tokens = distill.payload_size or default_tokens(distill.payload, classes)
        compact = row_bytes(distill.payload, tokens, classes)
        row = compact if compact < 4 * classes else row
    predictions, sequences, _ = sample.shape
    checksums = _CHECKSUM_BYTES * spec.team_size * data.gradient_accumulation_steps
    return predictions * row + sequences * 2 * width * ("nsp" in spec.models.heads) + checksums
