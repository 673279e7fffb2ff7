"""The training loop, on one rank."""

from contextlib import ExitStack, closing

import torch

from codistill import Teams
from codistill.bert.base import Bert
from codistill.bert.model import build_model
from codistill.errors import InputError
from codistill.seeds import derive_seed
from codistill.training.evaluation import evaluate
from codistill.training.feed import feed
from codistill.training.job.monitor import Monitor
from codistill.training.learner import Learner
from codistill.training.meter import Meter
from codistill.training.metrics import MetricsLog
from codistill.training.plan import Plan
from codistill.training.saved import open_model
from codistill.training.schedule import Schedule
from codistill.training.snapshots.format import Position
from codistill.training.snapshots.writer import SnapshotWriter


class Trainer(ExitStack):
    def __init__(self, plan: Plan, teams: Teams, device: torch.device, monitor: Monitor) -> None:
        super().__init__()
        self.plan, self.teams, self.monitor = plan, teams, monitor
        self.options = options = plan.options
        self.at = plan.start.position
        self.saved_step = self.at.step
        self.schedule = Schedule.from_options(options)
        model = _starting_model(plan, teams.team).to(device)
        self.learner = Learner(model, teams, options, plan.precision)
        self.meter = Meter(device, "nsp" in model.heads, options.distillation_weight)
        self._restore()
        batches = feed(plan, teams, self.learner.co.shares_batches, device)
        self.batches = self.enter_context(closing(batches))
        self.log: MetricsLog | None = None
        self.writer: SnapshotWriter | None = None
        if teams.team_rank == 0:
            log = MetricsLog(options, teams.team, self.at.step, plan.last_step)
            self.log = self.enter_context(log)
            self.writer = SnapshotWriter(plan, teams.team, monitor.new_store())

    def train(self) -> Position:
        """Run to the end of the phase, or to the step agreed after a signal, and save there."""
        options = self.options
        while self.at.step < self.plan.stop_step and self.monitor.may_begin(self.at.step + 1):
            rate = self.schedule(self.at.phase_step)
            self._step(rate)
            if self._due(options.max_skipped_steps) or self._due(options.num_steps_per_checkpoint):
                self._stop_if_diverged()
            if self._due(options.log_freq):
                self._record(self.meter.row() | {"learning_rate": rate})
            if self._due(options.eval_steps) and self.plan.held_out:
                self._record(self._evaluate())
            if self._due(options.num_steps_per_checkpoint):
                self._save()
        self._save()
        if self.writer:
            self.monitor.waiting_for("the disk to take the last snapshot")
            self.writer.wait()
        return self.at

    def _due(self, interval: int) -> bool:
        step = self.at.step
        return step == self.plan.last_step or (interval > 0 and step % interval == 0)

    def _step(self, rate: float) -> None:
        at, teams = self.at, self.teams
        self.monitor.waiting_for("its batch from the shards")
        batches = next(self.batches)
        self.monitor.waiting_for(self._step_needs())
        # Dropout is a function of the step, as the data is. So there is no generator to save.
        torch.manual_seed(derive_seed(at.seed, "dropout", teams.team, teams.team_rank, at.step))
        self.meter.add(self.learner.step(batches, rate))
        self.at = at.advanced(self.options.train_batch_size)
        if self.log and self.writer:
            self.log.tick()
            self.writer.check()

    def _step_needs(self) -> str:
        needs = ["its own computation"]
        if self.teams.team_size > 1:
            needs.append("its team's gradients")
        options = self.options
        if options.online_distillation != "none" and self.at.step + 1 >= options.burnin_steps:
            needs.append("the exchange with the other teams")
        return " or ".join(reversed(needs))

    def _record(self, row: dict[str, float]) -> None:
        if self.log:
            self.log.write(self.at.step, row)

    def _evaluate(self) -> dict[str, float]:
        self.monitor.waiting_for("its team's evaluation")
        share = self.plan.held_out[self.teams.team_rank :: self.teams.team_size]
        return evaluate(self.learner.model, share, self.plan.precision, self.teams.dp_group)

    def _stop_if_diverged(self) -> None:
        scale, limit = self.learner.loss_scale, self.options.max_skipped_steps
        skipped = int(scale.skipped_in_a_row)
        # A dynamic scale skips its first few steps by design, while it comes down.
        if skipped >= (limit if scale.dynamic else min(limit, self.plan.last_step)):
            remedy = "use --precision bf16 or fp32, or " * (self.plan.precision == "fp16")
            raise InputError(
                f"team {self.teams.team}'s loss or gradients were not finite (NaN or inf) for "
                f"{skipped} steps in a row, up to step {self.at.step}; none of them changed the "
                f"weights. Check the starting weights and the data, {remedy}lower --learning_rate"
            )

    def _save(self) -> None:
        if self.writer and self.at.step > self.saved_step:
            self.monitor.waiting_for("the disk to take the previous snapshot")
            state = self.learner.state_dict() | self.meter.state_dict()
            self.writer.save(self.at, {"model": self.learner.model.state_dict(), "state": state})
        self.saved_step = self.at.step

    def _restore(self) -> None:
        start = self.plan.start
        if start.snapshot:
            state = start.snapshot.read(start.sources[self.teams.team], "state")
            if start.regrouped:  # These are another team's peers. A fresh swap replaces them.
                state = {k: v for k, v in state.items() if not k.startswith("codistiller.peer.")}
            self.learner.load_state_dict(state)
            self.meter.load_state_dict(state)


def _starting_model(plan: Plan, team: int) -> Bert:
    start = plan.start
    torch.manual_seed(derive_seed(start.position.seed, "weights", team))
    model = build_model(plan.config)
    if start.snapshot:
        model.load_state_dict(start.snapshot.read(start.sources[team], "model"))
    elif plan.options.init_checkpoint:
        saved = open_model(plan.options.init_checkpoint, team, any_team=True)
        # The plan has already reported what is missing, which keeps its fresh values.
        model.load_state_dict(saved.fitted(plan.config, lambda _: None), strict=False)
    return model
