"""The training loop, on one rank."""

import dataclasses
from contextlib import ExitStack, closing

import torch
import torch.distributed as dist

from codistill import Teams
from codistill.checkpoint.snapshot import Losses, TrainState
from codistill.checkpoint.writer import SnapshotWriter
from codistill.data.seeds import derive_seed
from codistill.distributed.watchdog import Unwatched, Watchdog
from codistill.models.batch import Batch
from codistill.parallel.replica import ParallelDims
from codistill.spec.run import RunSpec
from codistill.training.builders import build_schedule, build_sinks, build_train_modules
from codistill.training.dataloader import build_dataloader
from codistill.training.member import Member


class Trainer(ExitStack):
    """Outside a job it has no `watchdog`, and writes no files."""

    def __init__(
        self, spec: RunSpec, teams: Teams, device: torch.device, watchdog: Watchdog | None = None
    ) -> None:
        super().__init__()
        self.spec, self.teams, self.device = spec, teams, device
        self.config = config = spec.config
        self.watchdog = watchdog or Unwatched()
        self.team = config.job_teams[teams.team]
        self.state = spec.resume.state
        self.saved_step = self.previous_step = self.state.step
        self.last_batch: Batch | None = None
        self.schedule = build_schedule(config)
        layout = config.parallel.fsdp, config.parallel.layer_shards, spec.execution.replayed
        self.dims = ParallelDims(teams, device, *layout)
        modules = build_train_modules(spec, self.dims)
        self.members = [Member(spec, team, module) for team, module in modules.items()]
        """The largest comes first."""
        self.train_module = self.members[0].module
        self.timers = self.train_module.timers
        self._begin_syncs()
        batches = build_dataloader(spec, self.team, teams.team_rank, device)
        self.batches = self.enter_context(closing(batches))
        for member in self.members if watchdog and teams.team_rank == 0 else ():
            assert watchdog is not None
            member.sinks = build_sinks(config, member.team, self.state, device)
            saved = config.checkpoint, spec.record, spec.models.vocabulary, config.job_teams
            place = config.job_teams.index(member.team), watchdog.new_store()
            streams = self.dims.layer_shards > 1
            member.writer = SnapshotWriter(*saved, *place, spec.models.source_files, streams)

    def train(self) -> TrainState:
        """Run to the end of the phase, or to the step agreed after a signal, and save there."""
        config, checkpoint = self.config, self.config.checkpoint
        held_out = self.spec.data.held_out
        if held_out and config.eval.eval_on_start and not self.state.phase_step:
            self._evaluate()
        while self.state.step < self.spec.stop_step and self._may_begin():
            lr = self.schedule(self.state.phase_step)
            self._step(lr)
            for member in self.members:
                if self._due(config.precision.max_skipped_steps) or self._due(checkpoint.every):
                    member.stop_if_diverged(self.state.step)
                if self._due(config.metrics.log_freq):
                    member.record(self.state.step, member.training_row(lr))
            marked = config.legacy.evaluation_due(self.state.samples, config.data.train_batch_size)
            wanted = self._due(checkpoint.every, checkpoint.first_checkpoint_step)
            if held_out and (self._due(config.eval.eval_steps) or marked):
                self._evaluate()
                wanted |= self._improved() and self.state.step >= checkpoint.first_checkpoint_step
            if wanted or self.state.phase_step == self.schedule.cooldown_start:
                with self.timers("snapshot"):
                    self._save()
        self._save()
        self._finish()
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
        state, peers = self.state, self.config.distill
        self.watchdog.waiting_for("its batch from the shards")
        with self.timers("data"):
            batch = next(self.batches)
        self.watchdog.waiting_for(self._step_needs())
        self.last_batch = batch.micro_batches[-1]
        for member in self.members:
            if member.module.larger:  # It teaches with the decoder that made its predictions.
                member.module.larger.copy_decoder()
        for member in self.members:
            # Dropout is a function of the step, as the data is. So there is no generator to save.
            seed = derive_seed(state.seed, "dropout", member.team, self.dims.dp_rank, state.step)
            torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes a millisecond.
            if self.device.type != "cpu":
                torch.get_device_module(self.device).manual_seed(seed)
            member.meter.add(member.module.step(batch, lr * member.rate_factor))
            batch, member.losses = member.module.passed_on, Losses()
            if state.step < peers.burnin_steps or not peers.weight:
                batch = batch._replace(larger_outputs=())
            for sink in member.sinks:
                sink.tick()
            if member.writer:
                member.writer.check()
        self.state = state.advanced(self.config.data.train_batch_size)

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

    def _evaluate(self) -> None:
        self.watchdog.waiting_for("the evaluation, in which all teams take part")
        for member in self.members:
            member.record(self.state.step, results := member.evaluate())
            if self.config.eval.reaches_target(results) and self.state.step < self.spec.stop_step:
                self.watchdog.stop_here()

    def _improved(self) -> bool:
        """Whether any team's evaluation at this step was its best in this job."""
        improved = torch.tensor(sum(member.improved() for member in self.members))
        if self.teams.num_teams > 1:
            dist.all_reduce(improved, group=self.teams.peer_group)
        return bool(improved)

    def _save(self) -> None:
        if self.state.step > self.saved_step and not self.config.checkpoint.skip_checkpoint:
            self.watchdog.waiting_for("the disk to take the previous snapshot")
            for member in self.members:
                member.save(self.state, self.last_batch)
        self.saved_step = self.state.step

    def _finish(self) -> None:
        for member in self.members:
            for sink in member.sinks:
                sink.close(self.state.step)
            if member.writer:
                self.watchdog.waiting_for("the disk to take the last snapshot")
                member.writer.wait()

    def _begin_syncs(self) -> None:
        tokens = self.config.data.train_batch_size * self.spec.data.tokens_per_sample
        for sync in self.train_module.syncs.values():
            self.watchdog.waiting_for("the weights that the teams share")
            self.callback(sync.close)
            sync.begin(self.state.step, self.spec.last_step, tokens)
