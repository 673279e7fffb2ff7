"""Teams in transformers' Trainer.

The Trainer takes the default process group for its job, in many places that no argument reaches.
So the team is made the default group, and the Trainer then trains, evaluates and saves that team.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.data import IterableDataset

from codistill.codistillation.codistiller import Codistiller
from codistill.data.seeds import derive_seed
from codistill.distributed.teams import Teams
from codistill.errors import InputError, logger
from codistill.storage.local import atomic, safetensors_path
from codistill.sync.diloco import DiLoCo

STATE_FILE = "codistill.safetensors"
FORMAT_VERSION = 1
_IGNORED_LABEL = -100
_TEAM_FOLDER = re.compile(r"team\.\d+")


def attach(trainer: Any, teams: Teams, *methods: Codistiller | DiLoCo) -> None:
    """Make a transformers `Trainer` train this rank's team, which `methods` join to the others.

        teams = codistill.split(2)
        trainer = Trainer(model=model, args=args, train_dataset=dataset)
        codistill.attach(trainer, teams, codistill.Codistiller(model, teams, burnin_steps=1000))
        trainer.train()

    Every rank must call this, before it trains or evaluates. From then on, torch's default
    process group is the team. Each team reads the whole dataset in an order of its own, evaluates
    its own model, and saves under `output_dir/team.K`. With `resume_from_checkpoint=True`, all
    teams go on from the newest step that every one has saved.

    Args:
        trainer: A `Trainer` or a subclass, which is changed in place.
        teams: From `split`.
        methods: A `Codistiller`, a `DiLoCo` or both, made from the trainer's model after the
            trainer has moved it to its device. Their `step` is called for you, in this order.
    """
    from transformers import TrainerCallback, set_seed

    _check(trainer, teams, methods)
    args = trainer.args
    dist.group.WORLD = teams.team_group
    for state in (args.distributed_state, trainer.accelerator.state):
        state.num_processes, state.process_index = teams.team_size, teams.team_rank
    trainer.state.is_world_process_zero = teams.team_rank == 0

    args.output_dir = _own_folder(args.output_dir, teams)
    args.save_total_limit = args.save_total_limit and max(2, args.save_total_limit)
    args.push_to_hub = args.push_to_hub and teams.team == 0
    args.run_name = args.run_name and f"{args.run_name}/team.{teams.team}"
    order = args.seed if args.data_seed is None else args.data_seed
    args.data_seed = derive_seed(order, "data", teams.team) % 2**32
    trainer.accelerator.dataloader_config.data_seed = args.data_seed
    set_seed(derive_seed(args.seed, "dropout", teams.team) % 2**32)

    # BERT takes the step's count of labels but ignores it. Its loss would then grow with the ranks
    # and the micro-batches, and outweigh the divergence.
    trainer.model_accepts_loss_kwargs = False
    hooks = _Hooks(trainer, teams, methods)
    for name in ("train", "compute_loss", "save_model"):
        setattr(trainer, name, partial(getattr(hooks, name), getattr(trainer, name)))
    events = {name: getattr(hooks, name) for name in ("on_step_end", "on_evaluate")}
    trainer.add_callback(type("TeamsCallback", (TrainerCallback,), events))


def _check(trainer: Any, teams: Teams, methods: Sequence[Any]) -> None:
    args, world = trainer.args, teams.num_teams * teams.team_size
    if not all(isinstance(method, Codistiller | DiLoCo) for method in methods):
        raise TypeError("after the trainer and the teams, attach takes a Codistiller or a DiLoCo")
    refusals = {
        "a trainer that it has already changed": isinstance(trainer.train, partial),
        "a trainer that has already trained": trainer.model_wrapped is not trainer.model,
        "FSDP, DeepSpeed or tensor parallelism; each team uses DDP": (
            trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or teams.tp_group
        ),
        "model_init, which replaces the model; pass model=": trainer.model_init,
        'save_strategy="best", since all teams must save at the same steps': (
            args.save_strategy == "best"
        ),
        'mode="logit", since each team reads its own batches; swap weights': any(
            isinstance(method, Codistiller) and method.shares_batches(1 << 62) for method in methods
        ),
        f"a trainer that sees {args.world_size} of the {world} ranks; without GPUs, pass "
        "use_cpu=True to TrainingArguments": args.world_size not in (world, teams.team_size),
    }
    for what, found in refusals.items():
        if found:
            raise InputError(f"attach cannot work with {what}")
    if isinstance(trainer.train_dataset, IterableDataset) and teams.num_teams > 1:
        logger.warning("the dataset sets its own order, so shuffle or shard it by teams.team")


def _own_folder(folder: str, teams: Teams) -> str:
    """This team's counterpart of a path that every rank was given."""
    parts, own = list(Path(folder).parts), f"team.{teams.team}"
    for index in range(len(parts))[:-3:-1]:  # The team's folder, or one within it.
        if _TEAM_FOLDER.fullmatch(parts[index]):
            return str(Path(*parts[:index], own, *parts[index + 1 :]))
    return str(Path(folder, own))


class _Hooks:
    """Methods with a `usual` argument stand in for the Trainer's, which that argument is."""

    def __init__(self, trainer: Any, teams: Teams, methods: Sequence[Codistiller | DiLoCo]) -> None:
        self.trainer, self.teams = trainer, teams
        self.methods = {f"{n}.{type(each).__name__}.": each for n, each in enumerate(methods)}

    def compute_loss(
        self, usual: Callable, model: Any, inputs: Any, return_outputs: bool = False, **more: Any
    ) -> Any:
        trainer, labels = self.trainer, inputs.get("labels")
        active = [m for m in self.methods.values() if isinstance(m, Codistiller) and m.active]
        if not (active and model.training):
            return usual(model, inputs, return_outputs=return_outputs, **more)
        loss, outputs = usual(model, inputs, return_outputs=True, **more)
        if isinstance(outputs, Mapping):  # A model's other outputs may be hidden states.
            logits = {name: head for name, head in outputs.items() if "logits" in name}
        else:
            logits = dict(enumerate(outputs))
        fits = labels is not None and any(h.shape[:-1] == labels.shape for h in logits.values())
        mask = labels != _IGNORED_LABEL if fits else None
        # The Trainer divides a loss by the micro-batches only if it is a mean over one of them.
        divided = getattr(trainer, "loss_is_scaled_for_ga", None)
        divided = trainer.compute_loss_func if divided is None else divided
        parts = trainer.current_gradient_accumulation_steps if divided else 1
        with trainer.accelerator.autocast():
            loss = loss + sum(each.loss(logits, inputs, mask=mask) for each in active) / parts
        return (loss, outputs) if return_outputs else loss

    def on_step_end(self, *_: Any, **__: Any) -> None:
        for method in self.methods.values():
            method.step()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A team that stopped early alone would leave the others waiting for it."""
        if self.trainer.is_in_train:
            control.should_training_stop = any(self._from_teams(control.should_training_stop))

    def save_model(
        self, usual: Callable, output_dir: str | None = None, _internal_call: bool = False
    ) -> None:
        folder = _own_folder(output_dir or self.trainer.args.output_dir, self.teams)
        checkpoint = _internal_call and Path(folder).name.startswith("checkpoint-")
        if checkpoint:  # No team may delete the last checkpoint that all of them have.
            self._from_teams(None)
        usual(folder, _internal_call=_internal_call)
        if checkpoint and self.trainer.args.should_save:
            state = {"format": torch.tensor(FORMAT_VERSION)}
            for prefix, method in self.methods.items():
                state |= {prefix + k: v.contiguous() for k, v in method.state_dict().items()}
            with atomic(Path(folder, STATE_FILE)) as scratch:
                save_file(state, scratch)

    def train(
        self, usual: Callable, resume_from_checkpoint: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if not resume_from_checkpoint:
            return usual(None, *rest, **more)
        folder = self._common_checkpoint(resume_from_checkpoint)
        with safetensors_path(path := folder / STATE_FILE) as name:
            state: dict[str, Tensor] = load_file(name)
        if int(state.pop("format")) > FORMAT_VERSION:
            raise InputError(f"{path} has a newer format; upgrade codistill to read it")
        for prefix, method in self.methods.items():
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            if not own:
                raise InputError(
                    f"{path} was saved without this {type(method).__name__}; attach the same "
                    "methods in the same order, or start from the checkpoint with from_pretrained"
                )
            method.load_state_dict(own)
        return usual(str(folder), *rest, **more)

    def _common_checkpoint(self, asked: Any) -> Path:
        if asked is True:
            place = Path(self.trainer.args.output_dir)
            found = list(place.glob("checkpoint-*"))
        else:
            found = [place := Path(_own_folder(asked, self.teams))]
        # The Trainer writes its own state last.
        needed = STATE_FILE, "trainer_state.json"
        whole = {each.name: each for each in found if all((each / n).exists() for n in needed)}
        if common := set(whole).intersection(*self._from_teams(list(whole))):
            return whole[max(common, key=lambda name: (len(name), name))]
        raise InputError(f"{place} and its counterparts have no checkpoint that every team saved")

    def _from_teams(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.teams.num_teams
        dist.all_gather_object(values, value, group=self.teams.peer_group)
        return values
