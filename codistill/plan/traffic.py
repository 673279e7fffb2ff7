"""The bytes that a team sends to the others, as `cross_team_bytes` will count them."""

from collections.abc import Iterator
from typing import NamedTuple

from codistill.comm.codec import encoded_size
from codistill.comm.compression import Compressor
from codistill.comm.payloads import default_tokens, row_bytes
from codistill.config import TrainConfig
from codistill.models.build import build_meta_model, parameter_count
from codistill.optim.precision import DTYPES
from codistill.plan.sample import DataSample
from codistill.spec.run import RunSpec

_CHECKSUM_BYTES = 8


class Messages(NamedTuple):
    times: int
    size: float
    """The bytes that leave the team each time."""
    steps_in_flight: float = 0
    """The steps that go on while one travels."""


def team_traffic(spec: RunSpec, config: TrainConfig, sample: DataSample) -> Iterator[Messages]:
    """What the job's first team would send in the rest of the phase, by `config`'s method."""
    team, teams, distill, outer = (
        config.job_teams[0],
        config.num_teams,
        config.distill,
        config.diloco,
    )
    start, model = spec.resume.state.step, spec.models.configs[team]
    listeners = 1 if distill.folder else len(distill.peers_of(team, teams))

    def times(first: int, every: int) -> int:
        """How many of the steps `first`, `first + every` and so on lie ahead."""
        behind, in_all = (max(0, (step - first) // every + 1) for step in (start, spec.last_step))
        return max(0, in_all - behind)

    if distill.swaps_weights:
        swaps = times(distill.burnin_steps, distill.every) + (start == distill.burnin_steps == 0)
        size = encoded_size(build_meta_model(model), distill.wire_format)
        flight = distill.every if distill.folder else distill.steps_in_flight
        yield Messages(swaps, size * listeners, flight)
    if distill.exchanges_logits:
        size = round(_logit_bytes(spec, config, sample))
        yield Messages(times(distill.burnin_steps + 1, 1), size * listeners)
    if outer.every:
        count = parameter_count(model)
        if distill.folder:
            size = Compressor(outer.bits, outer.density).size(count) if outer.bits else 4 * count  # type: ignore[arg-type]
            rounds = times(outer.every, outer.every)
            yield Messages(rounds, size, outer.every)
            # Teams take turns with the shared weights and their momentum.
            copies = rounds // outer.checkpoint_rounds // teams
            yield Messages(copies, 8 * count, outer.every * outer.checkpoint_rounds)
            return
        if not outer.bits:
            yield Messages(times(outer.every, outer.every), all_reduce_bytes(count, teams))
            return
        size = Compressor(outer.bits, outer.density).size(count // outer.fragments)  # type: ignore[arg-type]
        delay = outer.every // outer.fragments if outer.delay is None else outer.delay
        turns = (n * outer.every // outer.fragments for n in range(outer.fragments))
        copies_sent = (teams - 1) * (2 / teams if outer.reduce_scatter else 1)
        yield Messages(sum(times(n, outer.every) for n in turns), size * copies_sent, delay)


def all_reduce_bytes(parameters: int, sides: int) -> float:
    """What each side sends in a ring all-reduce in fp32."""
    return 4 * parameters * 2 * (sides - 1) / sides


def _logit_bytes(spec: RunSpec, config: TrainConfig, sample: DataSample) -> float:
    distill, classes, data = config.distill, spec.models.vocab_size, config.data
    width = DTYPES[spec.precision].itemsize
    row = classes * width
    if distill.compact:
        tokens = distill.payload_size or default_tokens(distill.payload, classes)
        compact = row_bytes(distill.payload, tokens, classes)
        row = compact if compact < 4 * classes else row
    each = sample.predictions * row + 2 * width * ("nsp" in spec.models.heads)
    checksums = _CHECKSUM_BYTES * spec.team_size * data.gradient_accumulation_steps
    return sample.usual(each, data.train_batch_size) + checksums
