"""Older trainers' command lines, translated into our options. Nothing else knows of dialects.

docs/guides/migrating.md lists the main flags, and where our results differ on purpose.
"""

import math
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from codistill.errors import InputError
from codistill.options.fields import number
from codistill.options.flags import Parser, argument_type, as_flags
from codistill.options.layers import Origin, Settings

# Their spelling, and the flags of ours that stand for it.
_RENAMED = {
    "--input_dir": "--input_file",
    "--bert_config_path": "--config_file",
    "--init_tf_checkpoint": "--init_checkpoint",
    "--opt_lamb_beta_1": "--beta1",
    "--opt_lamb_beta_2": "--beta2",
    "--json-summary": "--json_summary",
    "--local-rank": "--local_rank",
    "--fp16": "--precision=fp16",
    "--amp": "--precision=fp16",
}
# For each reason, the flags that need do nothing. A trailing = marks one that takes a value.
_NEEDLESS = {
    "the fast path is always on": """
        cuda_graphs disable_jit_fusions no_dense_sequence_output pad unpad pad_fmha unpad_fmha
        exchange_padding dense_seq_output enable_stream enable_fuse_dropout disable_fuse_mask
        disable_fuse_scale disable_fuse_qkv disable_apex_softmax fused_mha no-fused_mha
        fused_gelu_bias fused_gemm_gelu fused_dropout_add fused_bias_mha fused_bias_fc
        fused_bias_fc_loss_head use_cuda_graph use_transformer_engine2 bypass_amp
        cuda_graph_mode= max_iterations_per_graph=""",
    "gradients are always reduced once an update, in fp32, by torch's DDP": """
        allreduce_post_accumulation allreduce_post_accumulation_fp16 use_ddp ddp_type=
        use_gradient_as_bucket_view""",
    "LAMB is the same on every rank, unless --fsdp shards it": """
        distributed_lamb dwu-overlap-reductions dwu-e5m2-allgather dwu-group-size= dwu-num-blocks=
        dwu-num-chunks= dwu-num-rs-pg= dwu-num-ar-pg= dwu-num-ag-pg=""",
    "this is always on": "do_train use_env resume_phase2 cache_eval_data",
    "--max_steps decides the length, and every epoch has its own seed": """
        num_train_epochs= num_epochs_to_generate_seeds_for=""",
    "the shards decide it": "max_pack_factor=",
    "there is no profiler to start": "profile-start=",
}
_REFUSED = {
    "--profile": "no profiler is built in; run the job under nsys or py-spy",
    "--synthetic_input": "training needs shards, which `codistill sample-text` and `prepare` make",
}
_BY_SAMPLES = (
    "max_samples_termination",
    "num_samples_per_checkpoint",
    "min_samples_to_start_checkpoints",
)
OLDER_DEFAULTS: dict[str, Any] = {
    "optimizer": "lamb",
    "learning_rate": 5e-5,
    "max_steps": 1000,
    "train_batch_size": 32,
    "lr_schedule": "polynomial",
    "warmup_proportion": 0.01,
    "weight_decay_rate": 0.01,
    "beta1": 0.9,
    "beta2": 0.999,
    "local_init": False,
    "dynamic_masking": False,
    "extra_masking": 0.0,
    "eval_steps": 0,
    "eval_on_start": False,
    "num_eval_examples": 10_000,
    "num_steps_per_checkpoint": 100,
    "log_freq": 50,
}
"""What those trainers have in common."""
_DEFAULTS = {
    "codistill": "",
    "pfnet": """
        --precision=fp32 --restart_bias_correction --burnin_steps=0 --distillation_steps=50
        --distillation_weight=1""",
    "nvidia": "--precision=fp32 --restart_bias_correction --lr_step_offset=1 --log_freq=1",
    "mlperf": """
        --precision=fp32 --lr_step_offset=1 --lr_decay_power=1 --log_freq=1 --train_batch_size=18
        --max_steps=1536 --learning_rate=4e-5 --eval_batch_size=128 --mlperf_log
        --keep_n_most_recent_checkpoints=20 --eval_iter_start_samples=3000000
        --max_samples_termination=14000000 --num_samples_per_checkpoint=500000
        --min_samples_to_start_checkpoints=3000000""",
}
# No older trainer has these flags, so whoever gives one means ours.
_OURS = {"lr_step_offset", "lr_decay_steps", "checkpoint_prefix", "first_checkpoint_step"}
_PHASE1_END_STEP = 7038
_PFNET_PHASE2_MICRO_BATCH = 8


@dataclass(frozen=True)
class Translation:
    origin: Origin
    defaults: list[str]
    flags: list[str]
    notes: list[str]
    theirs: Namespace
    """What has no flag of ours, and can be used only once the batch is known."""

    def changes(self, command: Settings, team_size: Callable[[], int]) -> dict[str, Any]:
        """The options that the dialect means otherwise than we do, with our values for them."""
        options, changes = Namespace(**vars(command.with_defaults())), {}
        if meaning := _MEANINGS.get(options.dialect):
            changes = meaning(options, team_size(), self)
        changes |= _counted_in_samples(Namespace(**vars(options) | changes), self.theirs)
        given = {name for name, origin in command.origins.items() if origin != self.origin}
        overruled = given & {*_OURS, "num_steps_per_checkpoint"}
        return {name: value for name, value in changes.items() if name not in overruled}


def translate(argv: Sequence[str]) -> Translation:
    names = {word.partition("=")[0] for word in argv}
    for flag in sorted(names & _REFUSED.keys()):
        raise InputError(f"{flag} is not supported: {_REFUSED[flag]}")
    parser = _parser()
    dialect = parser.parse_known_args(argv)[0].dialect or _inferred(names)
    defaults = as_flags(OLDER_DEFAULTS) if dialect != "codistill" else []
    defaults += _DEFAULTS[dialect].split()
    if dialect == "mlperf" and "INIT_LOSS_SCALE" in os.environ:
        defaults.append(f"--init_loss_scale={os.environ['INIT_LOSS_SCALE']}")
    theirs, defaults = parser.parse_known_args(defaults)
    defaults += [f"--dialect={dialect}"] * (dialect != "codistill")
    theirs, rest = parser.parse_known_args(argv, theirs)
    if theirs.train_mlm_accuracy_window_size:
        raise InputError(
            "--train_mlm_accuracy_window_size is not supported: accuracy is measured only on "
            "held-out rows; pass 0"
        )

    flags = []
    for word in rest:
        name, equals, value = word.partition("=")
        flags.append(_RENAMED.get(name, name) + equals + value)
    if theirs.log_freq is not None:  # 0 turns MLPerf's logging off.
        every = f"--log_freq={math.ceil(theirs.log_freq) if theirs.log_freq > 0 else 1 << 62}"
        (flags if "--log_freq" in names else defaults).append(every)
    notes = [
        f"{' '.join(given)}: no effect, since {reason}"
        for reason, words in _NEEDLESS.items()
        if (given := [f for word in words.split() if (f := f"--{word.rstrip('=')}") in names])
    ]
    return Translation(Origin(f"the {dialect} dialect"), defaults, flags, notes, theirs)


def _parser() -> Parser:
    parser = Parser("codistill train", add_help=False, allow_abbrev=False)
    parser.add_argument("--dialect", choices=list(_DEFAULTS))
    for word in " ".join(_NEEDLESS.values()).split():
        parser.add_argument(
            f"--{word.rstrip('=')}", action="store" if "=" in word else "store_true"
        )
    for name in (*_BY_SAMPLES, "log_freq", "train_mlm_accuracy_window_size"):
        parser.add_argument(f"--{name}", type=argument_type(number))
    parser.add_argument("--average_packing_rate", type=argument_type(number), default=2)
    parser.add_argument("--packed_samples", action="store_true")
    return parser


def _inferred(names: set[str]) -> str:
    if "--bert_config_path" in names:
        return "mlperf"
    if "--input_dir" in names:
        return "nvidia"
    # Our flags are pfnet's, but only its scripts pass this one, which does nothing.
    return "pfnet" if "--bert_model" in names else "codistill"


def _pfnet(options: Namespace, team_size: int, said: Translation) -> dict[str, Any]:
    name = options.optimizer
    lamb = name.endswith("lamb")
    batch = max(1, options.train_batch_size // team_size)
    changes: dict[str, Any] = {
        "optimizer": {"lamb": "bert_lamb", "adam": "bert_adam"}.get(name, name),
        "lr_step_offset": int(lamb),
        "train_batch_size": batch * team_size,
    }
    if options.online_distillation != "none" and options.logit_payload == "dense":
        changes["distillation_loss"] = options.distillation_loss or "kl_divergence"
    if batch * team_size != options.train_batch_size:
        said.notes.append(f"--train_batch_size is rounded to {batch} on each of {team_size} ranks")
    if options.resume_step >= 0:
        said.notes.append("--resume_step takes effect here, though pfnet's trainer ignores it")
    if options.lr_schedule != "polynomial" or options.learning_rate == "auto":
        return changes
    if not options.phase2:
        return changes | {"lr_decay_steps": int(options.max_steps / 9 * 10)}

    end = changes["phase1_end_step"] = options.phase1_end_step or _PHASE1_END_STEP
    pieces, left_over = divmod(batch, _PFNET_PHASE2_MICRO_BATCH)
    alone = options.online_distillation == "none" and options.gradient_accumulation_steps == 1
    if alone and not left_over:
        changes["gradient_accumulation_steps"] = pieces
    if lamb and end >= 10 * options.max_steps:
        raise InputError(
            f"pfnet's phase 2 starts LAMB at a rate of zero or less when --phase1_end_step {end} "
            f"is ten times --max_steps {options.max_steps} or more"
        )
    if lamb:
        rate = options.learning_rate * (1 - end / (10 * options.max_steps))
        changes |= {"learning_rate": rate, "warmup_proportion": 0.0}
    return changes


def _nvidia(options: Namespace, team_size: int, said: Translation) -> dict[str, Any]:
    changes: dict[str, Any] = {"train_batch_size": options.train_batch_size * team_size}
    if options.init_checkpoint and options.resume_from_checkpoint:
        # That starts a run at step 0, in either phase.
        return changes | {"init_moments": True, "phase2": False, "phase1_end_step": None}
    if options.init_checkpoint:
        said.notes.append(
            "--init_checkpoint gives the weights here, though NVIDIA's trainer ignores it without "
            "--resume_from_checkpoint"
        )
    if options.phase2:
        changes["phase1_end_step"] = options.phase1_end_step or _PHASE1_END_STEP
    return changes


def _mlperf(options: Namespace, team_size: int, said: Translation) -> dict[str, Any]:
    changes: dict[str, Any] = {
        "train_batch_size": options.train_batch_size * team_size,
        "checkpoint_prefix": f"phase{1 + options.phase2}_",
        "phase2": False,
    }
    if not options.warmup_steps:
        steps = int(options.max_steps * options.warmup_proportion)
        changes |= {"warmup_steps": float(steps), "start_warmup_step": 0.0, "warmup_proportion": 0}
    return changes


_MEANINGS: dict[str, Callable[[Namespace, int, Translation], dict[str, Any]]] = {
    "pfnet": _pfnet,
    "nvidia": _nvidia,
    "mlperf": _mlperf,
}


def _counted_in_samples(options: Namespace, theirs: Namespace) -> dict[str, Any]:
    """MLPerf counts sequences, of which a packed row is taken to hold a fixed number."""
    packing = max(1, theirs.average_packing_rate) if theirs.packed_samples else 1
    most, every, first = (
        max(0, math.ceil((getattr(theirs, name) or 0) / (options.train_batch_size * packing)))
        for name in _BY_SAMPLES
    )
    changes: dict[str, Any] = {}
    if packing > 1:
        for name in ("eval_iter_samples", "eval_iter_start_samples"):
            changes[name] = math.ceil(getattr(options, name) / packing)
    if first:
        changes["first_checkpoint_step"] = first
    if every:
        changes["num_steps_per_checkpoint"] = every
    if 0 < most < options.max_steps and not 0 <= options.steps_this_run < most:
        changes["steps_this_run"] = most
    return changes
