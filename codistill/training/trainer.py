"""The training loop, on one rank."""

from contextlib import ExitStack, closing

import torch
import torch.distributed as dist

from codistill import Teams, flat_dist_call
from codistill.errors import InputError, notice
from codistill.seeds import derive_seed
from codistill.training.evaluation import evaluate
from codistill.training.feed import feed
from codistill.training.job.monitor import Monitor
from codistill.training.layout import Layout
from codistill.training.learner import Learner
from codistill.training.meter import Meter
from codistill.training.metrics import MetricsLog
from codistill.training.partners import Partners
from codistill.training.plan import Plan
from codistill.training.schedule import Schedule
from codistill.training.snapshots.format import Position
from codistill.training.snapshots.writer import Part, SnapshotWriter, lend_shards
from codistill.training.teacher.source import engage
from codistill.training.teacher.tutor import Tutor


class Trainer(ExitStack):
    def __init__(self, plan: Plan, teams: Teams, device: torch.device, monitor: Monitor) -> None:
        super().__init__()
        self.plan, self.teams, self.monitor = plan, teams, monitor
        self.options = options = plan.options
        self.team = options.job_teams[teams.team]
        self.at = plan.start.position
        self.saved_step = self.at.step
        self.schedule = Schedule.from_options(options)
        self.layout = Layout(teams, device, options.fsdp, options.compile)
        tutor, self.lessons = engage(plan, self.layout, plan.models.configs[self.team].hidden_size)
        self.learner = self._make_learner(tutor)
        self.clock = self.learner.clock
        self.meter = Meter(device, self.learner.model.heads, options, self.clock)
        self._restore()
        self.meals = self.enter_context(closing(feed(plan, self.team, teams.team_rank, device)))
        self.log: MetricsLog | None = None
        self.writer: SnapshotWriter | None = None
        if teams.team_rank == 0:
            log = MetricsLog(options, self.team, self.at, plan.last_step)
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
                self._record(self.meter.row() | self.learner.co.report() | {"learning_rate": rate})
            if self.plan.held_out and (self._due(options.eval_steps) or self._due_by_samples()):
                self._evaluate()
            if self._due(options.num_steps_per_checkpoint, options.first_checkpoint_step):
                with self.clock("snapshot"):
                    self._save()
        self._save()
        if self.log:
            self.log.finish(self.at.step)
        if self.writer:
            self.monitor.waiting_for("the disk to take the last snapshot")
            self.writer.wait()
        return self.at

    def _due(self, interval: int, first: int = 0) -> bool:
        step = self.at.step
        periodic = interval > 0 and step % interval == 0 and step >= first
        return periodic or step == self.plan.last_step

    def _due_by_samples(self) -> bool:
        """Whether this step has passed one of MLPerf's marks for an evaluation."""
        options = self.options
        every, past = options.eval_iter_samples, self.at.samples - options.eval_iter_start_samples
        return every > 0 and past >= 0 and past % every < options.train_batch_size

    def _step(self, rate: float) -> None:
        at, teams = self.at, self.teams
        self.monitor.waiting_for("its batch from the shards")
        with self.clock("data"):
            meal = next(self.meals)
        self.monitor.waiting_for(self._step_needs())
        # Dropout is a function of the step, as the data is. So there is no generator to save.
        seed = derive_seed(at.seed, "dropout", self.team, teams.team_rank, at.step)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes a millisecond.
        if self.layout.device.type != "cpu":
            torch.get_device_module(self.layout.device).manual_seed(seed)
        self.meter.add(self.learner.step(meal.batches, rate, meal.upcoming, self.lessons(meal)))
        self.at = at.advanced(self.options.train_batch_size)
        if self.log and self.writer:
            self.log.tick()
            self.writer.check()

    def _step_needs(self) -> str:
        needs = ["its own computation"]
        if self.teams.team_size > 1:
            needs.append("its team's gradients")
        options = self.options
        if options.teacher_ranks:
            needs.append("the teacher's ranks")
        distils = options.online_distillation != "none" and self.at.step + 1 >= options.burnin_steps
        if self.teams.num_teams > 1 and (distils or options.diloco_steps):
            needs.append("the exchange with the other teams")
        return " or ".join(reversed(needs))

    def _record(self, row: dict[str, float]) -> None:
        if self.log:
            self.log.write(self.at.step, row)

    def _evaluate(self) -> None:
        self.monitor.waiting_for("the evaluation, in which all teams take part")
        batches, teams = self.plan.held_out, self.teams
        share = batches[teams.team_rank :: teams.team_size]
        fillers = [None] * (len(batches[:: teams.team_size]) - len(share)) * self.layout.sharded
        model, precision = self.learner.model, self.plan.precision
        with self.clock("evaluation"), torch.compiler.set_stance("force_eager"):
            results = evaluate(model, [*share, *fillers], precision, teams)
        self.learner.replica.reshard()
        self._record(results)
        if self.options.reaches_target(results) and self.at.step < self.plan.stop_step:
            self.monitor.stop_here()

    def _stop_if_diverged(self) -> None:
        scale, limit = self.learner.loss_scale, self.options.max_skipped_steps
        skipped = int(scale.skipped_in_a_row)
        # A dynamic scale skips its first few steps by design, while it comes down.
        if skipped >= (limit if scale.dynamic else min(limit, self.plan.last_step)):
            remedy = "use --precision bf16 or fp32, or " * (self.plan.precision == "fp16")
            raise InputError(
                f"team {self.team}'s loss or gradients were not finite (NaN or inf) for "
                f"{skipped} steps in a row, up to step {self.at.step}; none of them changed the "
                f"weights. Check the starting weights and the data, {remedy}lower --learning_rate "
                "and go back to an earlier snapshot with --resume_step"
            )
        if skipped and not scale.dynamic and self.at.step == self.plan.last_step and self.log:
            notice(
                f"team {self.team}'s last {skipped} step(s) were not finite, so its final weights "
                "may be of no use; the last snapshot before those steps is kept"
            )

    def _save(self) -> None:
        wanted = self.at.step > self.saved_step and not self.options.skip_checkpoint
        if wanted and (self.writer or self.layout.sharded):
            self.monitor.waiting_for("the disk to take the previous snapshot")
            state = self.learner.state_dict() | self.meter.state_dict()
            part: Part = {"model": self.learner.model.state_dict(), "state": state}
            if self.writer:
                self.writer.save(self.at, part)
            else:
                lend_shards(part)
        self.saved_step = self.at.step

    def _make_learner(self, tutor: Tutor | None) -> Learner:
        plan, start = self.plan, self.plan.start
        model = plan.models.starting(self.options, start, self.team)
        if self.teams.team_size > 1:  # Unlike processors may draw unlike weights from one seed.
            group = self.teams.team_group
            flat_dist_call(model.parameters(), dist.broadcast, group=group, group_src=0)
        begun = bool(start.snapshot and start.snapshot.settings.get("diloco_steps"))
        partners = Partners(self.options, plan.models, diloco_has_begun=begun)
        return Learner(model, self.layout, self.options, plan.precision, partners, tutor)

    def _restore(self) -> None:
        state = self.plan.models.starting_state(self.options, self.plan.start, self.team)
        self.learner.load_state_dict(state)
        if "meter.totals" in state:  # An older trainer's checkpoint has no meter.
            self.meter.load_state_dict(state)
