"""One team's model on this rank, with what records its training. A rank has several in a family."""

import math
from collections.abc import Sequence

from codistill.checkpoint.snapshot import Losses, TrainState
from codistill.checkpoint.writer import Part, SnapshotWriter, lend_shards
from codistill.data.rows import Rows
from codistill.errors import Diverged, logger
from codistill.eval.held_out import checksum, combined, evaluate
from codistill.metrics.meter import Meter
from codistill.metrics.sinks import MetricsSink
from codistill.models.batch import Batch
from codistill.spec.run import RunSpec
from codistill.training.step import TrainModule


class Member:
    def __init__(self, spec: RunSpec, team: int, module: TrainModule) -> None:
        self.spec, self.team, self.module = spec, team, module
        self.rate_factor = spec.rate_factor(team)
        self.meter = Meter(module.device, module.loss_weights, module.timers)
        self.stateful = module.stateful | {"meter": self.meter}
        self.losses = Losses()
        """Those of the weights as they are now."""
        self.lowest_eval_loss = math.inf
        self.sinks: Sequence[MetricsSink] = ()
        self.writer: SnapshotWriter | None = None
        self._restore()

    def record(self, step: int, row: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(step, row)

    def training_row(self, lr: float) -> dict[str, float]:
        row = self.meter.row() | self.module.codistiller.report()
        for sync in self.module.syncs.values():
            row |= sync.report()
        return row | {"learning_rate": lr * self.rate_factor}

    def evaluate(self) -> dict[str, float]:
        sources = self.spec.data.held_out
        with self.module.timers("evaluation"), self.module.evaluating():
            results = combined(sources, [self._evaluate_on(each.batches) for each in sources])
        if math.isfinite(loss := results["eval_mlm_loss"]) and self.spec.trains_mlm_head:
            self.losses = Losses(loss, checksum(sources))
        return results

    def _evaluate_on(self, batches: list[Rows]) -> dict[str, float]:
        module, dims = self.module, self.module.replica.dims
        share = batches[dims.dp_rank :: dims.dp_size]
        fillers = [None] * (len(batches[:: dims.dp_size]) - len(share)) * dims.sharded
        return evaluate(module.model, [*share, *fillers], self.spec.precision, module.teams)

    def improved(self) -> bool:
        """Whether its evaluation at this step was its best in this job."""
        loss = math.inf if self.losses.eval_loss is None else self.losses.eval_loss
        before, self.lowest_eval_loss = self.lowest_eval_loss, min(loss, self.lowest_eval_loss)
        return loss < before

    def stop_if_diverged(self, step: int) -> None:
        scale, limit = self.module.loss_scale, self.spec.config.precision.max_skipped_steps
        skipped = int(scale.skipped_in_a_row)
        # A dynamic scale skips its first few steps by design, while it comes down.
        if skipped >= (limit if scale.dynamic else min(limit, self.spec.last_step)):
            remedy = "use --precision bf16 or fp32, or " * (self.spec.precision == "fp16")
            raise Diverged(
                f"team {self.team}'s loss or gradients were not finite (NaN or inf) for "
                f"{skipped} steps in a row, up to step {step}; none of them changed the "
                f"weights. Check the starting weights and the data, {remedy}lower --learning_rate "
                "and go back to an earlier snapshot with --resume_step"
            )
        if skipped and not scale.dynamic and step == self.spec.last_step and self.sinks:
            logger.warning(
                f"team {self.team}'s last {skipped} step(s) were not finite, so its final weights "
                "may be of no use; the last snapshot before those steps is kept"
            )

    def save(self, position: TrainState, last_batch: Batch | None) -> None:
        if not (self.writer or self.module.replica.dims.sharded):
            return
        if last_batch and self.spec.trains_mlm_head:
            self.losses = self.losses._replace(batch_loss=self.module.loss_on(last_batch))
        state = {
            f"{prefix}.{key}": value
            for prefix, each in self.stateful.items()
            for key, value in each.state_dict().items()
        }
        part: Part = {"model": self.module.saved_weights, "state": state}
        if self.writer:
            self.writer.save(position, part, self.losses)
        else:
            lend_shards(part)

    def _restore(self) -> None:
        """From whole tensors, whatever layout saved them."""
        state = self.spec.models.starting_state(self.spec.config, self.spec.resume, self.team)
        for name, each in self.stateful.items():
            prefix = f"{name}."
            if own := {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}:
                each.load_state_dict(own)
