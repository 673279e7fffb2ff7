"""The training loop, on one rank."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch
import torch.distributed as dist

from codistill import Teams
from codistill.checkpoint.snapshot import Losses, TrainState
from codistill.checkpoint.writer import Part, SnapshotWriter, lend_shards
from codistill.data.rows import Rows
from codistill.data.seeds import derive_seed
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError, logger
from codistill.eval.held_out import checksum, combined, evaluate
from codistill.metrics.meter import Meter
from codistill.metrics.sinks import MetricsSink
from codistill.models.batch import Batch
from codistill.parallel.replica import ParallelDims
from codistill.spec.run import RunSpec
from codistill.spec.teacher import build_teacher
from codistill.training.builders import build_schedule, build_sinks, build_train_module
from codistill.training.dataloader import build_dataloader
from codistill.training.step import TrainModule


class Trainer(ExitStack):
    def __init__(
        self, spec: RunSpec, teams: Teams, device: torch.device, watchdog: Watchdog
    ) -> None:
        super().__init__()
        self.spec, self.teams, self.device, self.watchdog = spec, teams, device, watchdog
        self.config = config = spec.config
        self.team = config.job_teams[teams.team]
        self.state = spec.resume.state
        self.saved_step = self.previous_step = self.state.step
        self.last_batch: Batch | None = None
        self.losses = Losses()
        """Those of the weights as they are now."""
        self.lowest_eval_loss = math.inf
        self.schedule = build_schedule(config)
        layout = config.parallel.fsdp, config.parallel.layer_shards, spec.execution.replayed
        self.dims = ParallelDims(teams, device, *layout)
        self.train_module = self._build_train_module()
        self.timers = self.train_module.timers
        self.meter = Meter(device, self.train_module.loss_weights, self.timers)
        self.stateful = self.train_module.stateful | {"meter": self.meter}
        self._restore()
        self._begin_syncs()
        batches = build_dataloader(spec, self.team, teams.team_rank, device)
        self.batches = self.enter_context(closing(batches))
        self.sinks: Sequence[MetricsSink] = ()
        self.writer: SnapshotWriter | None = None
        if teams.team_rank == 0:
            self.sinks = build_sinks(config, self.team, self.state, device)
            saved = config.checkpoint, spec.record, spec.models.vocabulary, config.job_teams
            store, source_files = watchdog.new_store(), spec.models.source_files
            streams = self.dims.layer_shards > 1
            self.writer = SnapshotWriter(*saved, teams.team, store, source_files, streams)

    def train(self) -> TrainState:
        """Run to the end of the phase, or to the step agreed after a signal, and save there."""
        config, checkpoint = self.config, self.config.checkpoint
        held_out = self.spec.data.held_out
        if held_out and config.eval.eval_on_start and not self.state.phase_step:
            self._evaluate()
        while self.state.step < self.spec.stop_step and self._may_begin():
            lr = self.schedule(self.state.phase_step)
            self._step(lr)
            if self._due(config.precision.max_skipped_steps) or self._due(checkpoint.every):
                self._stop_if_diverged()
            if self._due(config.metrics.log_freq):
                self._record(self.meter.row() | self._team_report() | {"learning_rate": lr})
            marked = config.legacy.evaluation_due(self.state.samples, config.data.train_batch_size)
            wanted = self._due(checkpoint.every, checkpoint.first_checkpoint_step)
            if held_out and (self._due(config.eval.eval_steps) or marked):
                self._evaluate()
                wanted |= self._improved() and self.state.step >= checkpoint.first_checkpoint_step
            if wanted or self.state.phase_step == self.schedule.cooldown_start:
                with self.timers("snapshot"):
                    self._save()
        self._save()
        for sink in self.sinks:
            sink.close(self.state.step)
        if self.writer:
            self.watchdog.waiting_for("the disk to take the last snapshot")
            self.writer.wait()
        return self.state

    def _may_begin(self) -> bool:
        """A team that has fallen behind other jobs first skips to their place in the schedule."""
        ahead = max((sync.shared_step for sync in self.train_module.syncs.values()), default=0)
        step = max(self.state.step, min(ahead, self.spec.stop_step - 1))
        if not self.watchdog.may_begin(step + 1):
            return False
        self.previous_step, self.state = self.state.step, dataclasses.replace(self.state, step=step)
        return True

    def _due(self, interval: int, first: int = 0) -> bool:
        step, before = self.state.step, self.previous_step
        periodic = interval > 0 and step // interval > before // interval and step >= first
        return periodic or step == self.spec.last_step

    def _step(self, lr: float) -> None:
        state = self.state
        self.watchdog.waiting_for("its batch from the shards")
        with self.timers("data"):
            batch = next(self.batches)
        self.watchdog.waiting_for(self._step_needs())
        # Dropout is a function of the step, as the data is. So there is no generator to save.
        seed = derive_seed(state.seed, "dropout", self.team, self.dims.dp_rank, state.step)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes a millisecond.
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        self.meter.add(self.train_module.step(batch, lr))
        self.state = state.advanced(self.config.data.train_batch_size)
        self.last_batch, self.losses = batch.micro_batches[-1], Losses()
        for sink in self.sinks:
            sink.tick()
        if self.writer:
            self.writer.check()

    def _step_needs(self) -> str:
        config = self.config
        distils = config.distill.enabled and self.state.step + 1 >= config.distill.burnin_steps
        meets = self.teams.num_teams > 1 and (distils or self.train_module.syncs)
        needs = {
            "the exchange with the other teams": meets,
            "the teacher's ranks": config.teacher.ranks,
            "its team's gradients": self.teams.team_size > 1,
            "its own computation": True,
        }
        return " or ".join(need for need, applies in needs.items() if applies)

    def _team_report(self) -> dict[str, float]:
        module = self.train_module
        reports = [module.codistiller.report(), *(sync.report() for sync in module.syncs.values())]
        return {name: value for report in reports for name, value in report.items()}

    def _record(self, row: dict[str, float]) -> None:
        for sink in self.sinks:
            sink.write(self.state.step, row)

    def _evaluate(self) -> None:
        self.watchdog.waiting_for("the evaluation, in which all teams take part")
        sources = self.spec.data.held_out
        with self.timers("evaluation"), self.train_module.evaluating():
            results = combined(sources, [self._evaluate_on(each.batches) for each in sources])
        self._record(results)
        if math.isfinite(loss := results["eval_mlm_loss"]) and self.spec.trains_mlm_head:
            self.losses = Losses(loss, checksum(sources))
        if self.config.eval.reaches_target(results) and self.state.step < self.spec.stop_step:
            self.watchdog.stop_here()

    def _improved(self) -> bool:
        """Whether any team's evaluation at this step was its best in this job."""
        loss = math.inf if self.losses.eval_loss is None else self.losses.eval_loss
        improved = torch.tensor(int(loss < self.lowest_eval_loss))
        self.lowest_eval_loss = min(loss, self.lowest_eval_loss)
        if self.teams.num_teams > 1:
            dist.all_reduce(improved, group=self.teams.peer_group)
        return bool(improved)

    def _evaluate_on(self, batches: list[Rows]) -> dict[str, float]:
        teams, dims = self.teams, self.dims
        share = batches[dims.dp_rank :: dims.dp_size]
        fillers = [None] * (len(batches[:: dims.dp_size]) - len(share)) * dims.sharded
        return evaluate(self.train_module.model, [*share, *fillers], self.spec.precision, teams)

    def _stop_if_diverged(self) -> None:
        scale, limit = self.train_module.loss_scale, self.config.precision.max_skipped_steps
        skipped, step = int(scale.skipped_in_a_row), self.state.step
        # A dynamic scale skips its first few steps by design, while it comes down.
        if skipped >= (limit if scale.dynamic else min(limit, self.spec.last_step)):
            remedy = "use --precision bf16 or fp32, or " * (self.spec.precision == "fp16")
            raise InputError(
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

    def _save(self) -> None:
        wanted = self.state.step > self.saved_step and not self.config.checkpoint.skip_checkpoint
        if wanted and (self.writer or self.dims.sharded):
            self.watchdog.waiting_for("the disk to take the previous snapshot")
            if self.last_batch and self.spec.trains_mlm_head:
                loss = self.train_module.loss_on(self.last_batch)
                self.losses = self.losses._replace(batch_loss=loss)
            state = {
                f"{prefix}.{key}": value
                for prefix, each in self.stateful.items()
                for key, value in each.state_dict().items()
            }
            part: Part = {"model": self.train_module.saved_weights, "state": state}
            if self.writer:
                self.writer.save(self.state, part, self.losses)
            else:
                lend_shards(part)
        self.saved_step = self.state.step

    def _restore(self) -> None:
        """From whole tensors, whatever layout saved them."""
        state = self.spec.models.starting_state(self.config, self.spec.resume, self.team)
        for name, each in self.stateful.items():
            prefix = f"{name}."
            if own := {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}:
                each.load_state_dict(own)

    def _begin_syncs(self) -> None:
        tokens = self.config.data.train_batch_size * self.spec.data.tokens_per_sample
        for sync in self.train_module.syncs.values():
            self.watchdog.waiting_for("the weights that the teams share")
            self.callback(sync.close)
            sync.begin(self.state.step, self.spec.last_step, tokens)

    def _build_train_module(self) -> TrainModule:
        spec, config, dims = self.spec, self.config, self.dims
        student = spec.models.configs[self.team]
        teacher = build_teacher(spec.teacher, config, dims, student) if spec.teacher else None
        model = spec.models.starting(config, spec.resume, self.team, dims)
        saved = spec.resume.snapshot.settings if spec.resume.snapshot else None
        return build_train_module(model, config, spec.models, dims, spec.precision, teacher, saved)
