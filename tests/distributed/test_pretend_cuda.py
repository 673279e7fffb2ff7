"""The CUDA branches, on the device in `pretend_cuda/`. Each new feature joins `MATRIX`."""

import json
import math
from dataclasses import dataclass
from functools import partial

import families
import pytest
import torch
import torch.nn.functional as F
from harness import Ranks, assert_same_run, flags, on_ranks, rows, snapshot, start_training
from modes import (
    ADAM,
    FSDP,
    LOGIT,
    OVERLAP,
    SAMPLED,
    SWAP,
    TOP_K,
    TP,
    TP_ALL,
    assert_same_to_rounding,
)
from pretend_cuda import flash, hooks
from pretend_cuda.build import build_shim
from pretend_cuda.server import Server
from pretend_cuda.syncs import recordings

from codistill.cli import main


@dataclass(frozen=True)
class Allowed:
    """A host sync that a step may have. Every other one fails the test."""

    function: str
    kinds: tuple[str, ...]
    reason: str
    most_in_a_step: float = math.inf

    def covers(self, sync):
        return sync.function == self.function and sync.kind in self.kinds


CAPTURE = Allowed(
    "Replayed._capture",
    ("synchronize",),
    "Before the graphs of a larger shape are captured, the memory of the others is given up.",
)
WEIGHTS_OUT = Allowed(
    "encode",
    ("copy to host",),
    "Weights that travel in the background, or through a folder, leave from host memory.",
    most_in_a_step=1,
)
UPDATE_OUT = Allowed(
    "StreamingDiLoCo._start",
    ("copy to host",),
    "A compressed update travels in the background, so it leaves from host memory too.",
    most_in_a_step=1,
)
MEAN_OUT = Allowed(
    "ReduceScatter.halfway",
    ("copy to host",),
    "The mean of a slice of the updates leaves in the same way.",
    most_in_a_step=1,
)
PEERS_COMPARED = Allowed(
    "FolderSwap._compare",
    ("copy to host",),
    "Once in a swap, the host learns which of the other jobs' models are worth running.",
    most_in_a_step=1,
)
ROUND_OUT = Allowed(
    "BucketDiLoCo._gather",
    ("synchronize",),
    "Once in a round, the weights go to the host, where they are compressed in the background.",
    most_in_a_step=1,
)
GLOO_OUT = Allowed(
    "Link.start",
    ("copy to host",),
    "Ranks that share a GPU have no NCCL, and Gloo sends from the host only.",
)
MASK_READ = Allowed(
    "FallbackBert.forward",
    ("read a value",),
    "transformers looks whether the attention mask hides anything, once in each forward pass.",
    most_in_a_step=2,
)


@dataclass(frozen=True)
class Fixture:
    """An option whose value is that of a fixture."""

    name: str


@dataclass(frozen=True)
class Saved:
    """An option whose value is the folder of one of `families`."""

    family: str
    head: bool = True


@dataclass(frozen=True)
class Case:
    ranks: int
    config: str | None
    """One of conftest's, or None to take --init_checkpoint's.

    Only "classic" has dropout, and "modern" has a window.
    """
    options: dict
    syncs: tuple[Allowed, ...] = ()
    """Each of these must occur, so that the list keeps no entry that it does not need."""
    share_gpu: bool = False
    resume: bool = False
    """Also stop halfway and resume, which must give the same bits."""

    @property
    def follows_the_cpu(self):
        """Dropout draws other masks on a device, and a folder's swaps depend on timing."""
        return self.config != "classic" and "exchange_dir" not in self.options


BF16, FP16 = {"precision": "bf16"}, {"precision": "fp16", "init_loss_scale": 8}
ACCUMULATE, CHECKPOINT = {"gradient_accumulation_steps": 2}, {"checkpoint_activations": True}
INT8, DILOCO = {"swap_precision": "int8"}, {"diloco_steps": 2}
EXACT_OVERLAP = OVERLAP | {"swap_precision": "fp32"}
FOLDER = SWAP | {"exchange_dir": Fixture("folder_with_a_peer"), "team_index": 0, "max_steps": 12}
FOLDER |= {"max_peer_gap": 9}
TEACHER = {"teacher": Fixture("teacher"), "hidden_weight": 0.5}
FLASH_TEACHER = TEACHER | {"teacher": Saved("modernbert")}
REPLAY = BF16 | {"compile": True}
TEXT = {"input_file": None, "text": Fixture("text"), "tokenizer": Fixture("tokenizer")}
MUON = ADAM | {"optimizer": "muon", "ema_decay": 0.7}
STREAM = DILOCO | {"diloco_bits": 2, "diloco_density": 0.25, "diloco_fragments": 2}
SLICED = STREAM | {"num_teams": 3, "diloco_reduce_scatter": True}
ROUNDS = STREAM | {"exchange_dir": Fixture("empty_folder"), "team_index": 0}
FAMILY = {"config_file": Fixture("two_models"), "online_distillation": "family", "burnin_steps": 2}

MATRIX = {
    # One rank. In fp32 attention is padded, and in half precision it is flash.
    "classic-fp32": Case(1, "exact", {"num_workers": 1}),
    "modern-fp32-adam": Case(1, "modern", ADAM | ACCUMULATE | CHECKPOINT),
    "modern-bf16": Case(1, "modern", BF16),
    "classic-fp16-adam": Case(1, "exact", FP16 | ADAM, resume=True),
    "dropout-bf16": Case(1, "classic", BF16 | ACCUMULATE | CHECKPOINT, resume=True),
    # One team.
    "ddp": Case(2, "exact", ACCUMULATE),
    "fsdp": Case(2, "exact", FSDP),
    "fsdp-muon": Case(2, "exact", FSDP | MUON),
    "tensor-parallel": Case(2, "modern", TP),
    "split-layers-fsdp-muon": Case(4, "exact", TP_ALL | FSDP | MUON),
    "split-layers-dropout-bf16": Case(2, "classic", TP_ALL | CHECKPOINT | BF16, resume=True),
    # Two teams.
    "overlap-int8-diloco": Case(
        2, "classic", OVERLAP | INT8 | DILOCO | BF16, (WEIGHTS_OUT,), resume=True
    ),
    "original-fsdp-bf16": Case(4, "classic", SWAP | FSDP | BF16, resume=True),
    "logit-dense-fp16": Case(2, "exact", LOGIT | FP16),
    "logit-topk-tensor-parallel": Case(4, "exact", TOP_K | TP),
    "logit-sampled": Case(2, "exact", SAMPLED),
    "diloco": Case(2, "exact", DILOCO),
    "streaming-muon-bf16": Case(2, "classic", STREAM | MUON | BF16, (UPDATE_OUT,), resume=True),
    "streaming-slices": Case(3, "exact", SLICED, (UPDATE_OUT, MEAN_OUT), resume=True),
    "exchange-dir": Case(1, "exact", FOLDER, (WEIGHTS_OUT, PEERS_COMPARED)),
    "exchange-dir-diloco-fsdp": Case(2, "exact", ROUNDS | FSDP, (ROUND_OUT,)),
    # Ranks that share one GPU.
    "shared-gpu-sharded": Case(2, "exact", TP | FSDP, share_gpu=True),
    "shared-gpu-original": Case(2, "exact", SWAP, (GLOO_OUT,), share_gpu=True),
    "shared-gpu-logit": Case(2, "exact", LOGIT, (GLOO_OUT,), share_gpu=True),
    # Text, which becomes token shards, with an evaluation before the first step.
    "text-bf16": Case(1, "modern", TEXT | BF16, resume=True),
    # A teacher.
    "teacher-live-bf16": Case(1, "modern", TEACHER | BF16, resume=True),
    "teacher-ranks": Case(3, "exact", TEACHER | {"teacher_ranks": 2}),
    "teacher-ranks-split-layers": Case(
        4, "modern", TP_ALL | {"teacher": Saved("modernbert"), "teacher_ranks": 2}
    ),
    "teacher-cached": Case(1, "exact", {"teacher_cache": Fixture("cache"), "hidden_weight": 0.5}),
    "teacher-no-head": Case(1, "modern", {"teacher": Saved("bert", head=False)}),
    "teacher-no-head-ranks-bf16": Case(
        3, "exact", {"teacher": Saved("modernbert", head=False), "teacher_ranks": 2} | BF16
    ),
    # Replayed. Attention is flash, which alone takes padded batches without Triton.
    "replay-accumulate-dropout": Case(1, "classic", REPLAY | ACCUMULATE, (CAPTURE,), resume=True),
    "replay-fp16-lamb": Case(1, "exact", REPLAY | FP16 | CHECKPOINT, (CAPTURE,)),
    "replay-team-muon": Case(2, "modern", REPLAY | TEXT | MUON | ACCUMULATE, (CAPTURE,)),
    "replay-overlap": Case(2, "exact", REPLAY | OVERLAP, (CAPTURE, WEIGHTS_OUT), resume=True),
    "replay-logit": Case(2, "exact", REPLAY | LOGIT, (CAPTURE,)),
    "replay-logit-topk": Case(2, "exact", REPLAY | TOP_K, (CAPTURE,)),
    "replay-exchange-dir": Case(
        1, "exact", REPLAY | FOLDER, (CAPTURE, WEIGHTS_OUT, PEERS_COMPARED)
    ),
    "replay-teacher": Case(1, "modern", REPLAY | FLASH_TEACHER, (CAPTURE,)),
    "replay-teacher-ranks": Case(
        3, "exact", REPLAY | FLASH_TEACHER | {"teacher_ranks": 2}, (CAPTURE,)
    ),
    "replay-teacher-cached": Case(
        1, "exact", REPLAY | {"teacher_cache": Fixture("cache"), "hidden_weight": 0.5}, (CAPTURE,)
    ),
    "replay-teacher-no-head": Case(
        1, "modern", REPLAY | {"teacher": Saved("bert", head=False)}, (CAPTURE,)
    ),
    "replay-family": Case(2, "exact", REPLAY | FAMILY | ACCUMULATE, (CAPTURE,), resume=True),
    # Other families. ELECTRA and MPNet run through transformers.
    "roberta-bf16": Case(1, None, {"init_checkpoint": Saved("roberta")} | BF16),
    "distilbert-under-xlm-roberta": Case(
        1, None, {"init_checkpoint": Saved("distilbert"), "teacher": Saved("xlm-roberta")}
    ),
    "fallback-ddp": Case(2, None, {"init_checkpoint": Saved("electra")}, (MASK_READ,)),
    "fallback-original-bf16": Case(
        2, None, {"init_checkpoint": Saved("mpnet")} | SWAP | BF16, (MASK_READ,)
    ),
    "fallback-teacher": Case(1, "exact", {"teacher": Saved("mpnet")}, (MASK_READ,)),
}


@pytest.fixture(scope="module")
def server(pytestconfig):
    return Server(build_shim(pytestconfig.cache.mkdir("pretend_cuda")))


@pytest.fixture
def train_on_device(server, train):
    def start(ranks=1, share_gpu=False, bug=None, **options):
        with server.forking():
            hook = partial(hooks.watch_steps, share_gpu=share_gpu, bug=bug)
            return train(ranks, hook=hook, **options)

    return start


@pytest.fixture(scope="module")
def command_on_device(server):
    def output(*argv):
        with server.forking():
            return Ranks(1, hooks.run_command, list(map(str, argv))).succeeds().output

    return output


@pytest.fixture(scope="module")
def teacher(base_options, assets, tmp_path_factory):
    run = tmp_path_factory.mktemp("teacher")
    options = base_options | {"config_file": assets / "deep.json", "output_dir": run}
    start_training(1, **options).succeeds()
    return run


@pytest.fixture
def text(assets):
    return assets / "text.txt"


@pytest.fixture
def two_models(assets):
    return f"{assets / 'modern.json'},{assets / 'exact.json'}"


@pytest.fixture
def tokenizer(assets):
    return assets / "phase1"


@pytest.fixture
def cache(teacher, assets, tmp_path):
    options = {"input_file": assets / "phase1", "output_dir": tmp_path / "cache"}
    main(["cache-teacher", str(teacher), *flags(**options)])
    return tmp_path / "cache"


@pytest.fixture
def empty_folder(tmp_path):
    return tmp_path / "exchange"


@pytest.fixture
def folder_with_a_peer(train, assets, tmp_path):
    options = {"exchange_dir": tmp_path / "exchange", "team_index": 1}
    options |= {"config_file": assets / "exact.json", "output_dir": tmp_path / "peer"}
    train(**SWAP, **options).succeeds()
    return tmp_path / "exchange"


def assert_syncs(job, expected):
    """The job's steps have each of the `expected` syncs, and no other."""
    ranks = [recordings(output) for output in job.outputs]
    assert ranks[0], f"no step was watched:\n{job.output}"
    unused = set(expected)
    for steps in ranks:
        for step, counts in enumerate(steps):
            for sync, count in counts.items():
                where = f"{sync.function} has {count} × {sync.kind} in the job's step {step}"
                allowed = next((each for each in expected if each.covers(sync)), None)
                assert allowed, f"{where}, which is not allowed"
                assert count <= allowed.most_in_a_step, f"{where}, which is too many"
                unused.discard(allowed)
    assert not unused, "these syncs are allowed, but no step has them"


def losses(run):
    teams = range(snapshot(run).num_teams)
    everything = (row for team in teams for row in rows(run, team, "step"))
    return [value for row in everything for name, value in row.items() if name.endswith("loss")]


@pytest.mark.parametrize("case", MATRIX.values(), ids=MATRIX)
@pytest.mark.first_case
def test_training_on_the_device(case, train_on_device, train, run, assets, tmp_path, request):
    options = {"config_file": case.config and assets / f"{case.config}.json"} | case.options
    for name, value in options.items():
        if isinstance(value, Fixture):
            options[name] = request.getfixturevalue(value.name)
        elif isinstance(value, Saved):
            model = families.network(value.family, value.head)
            options[name] = families.save(model, tmp_path / name, assets / "phase1")
    on_device = partial(train_on_device, case.ranks, case.share_gpu, **options)
    half = "precision" in options

    job = on_device().succeeds()
    assert "on cuda" in job.output
    assert ("and replayed" in job.output) == ("compile" in options)
    assert ("talk over Gloo" in job.output) == case.share_gpu
    padded = getattr(case.options.get("init_checkpoint"), "family", None) in families.SLOW
    assert (flash.ANNOUNCEMENT in job.output) == (half and not padded)
    last = rows(run)[-1]
    assert math.isfinite(last["loss"]) and last["skipped_steps"] == 0
    distils = options.keys() & {"online_distillation", "teacher", "teacher_cache"}
    headless = not getattr(case.options.get("teacher"), "head", True)
    assert (last["hidden_loss" if headless else "distillation_loss"] > 0) == bool(distils)
    assert_syncs(job, case.syncs)

    if case.follows_the_cpu:
        cpu = tmp_path / "cpu"
        train(case.ranks, **options | {"precision": "fp32", "output_dir": cpu}).succeeds()
        if half:
            assert losses(run) == pytest.approx(losses(cpu), rel=0.01, abs=0.01)
        else:
            assert_same_to_rounding(run, cpu)

    if case.resume:
        broken = tmp_path / "broken"
        on_device(output_dir=broken, steps_this_run=4).succeeds()  # An overlap is in flight.
        assert_syncs(on_device(output_dir=broken).succeeds(), case.syncs)
        assert_same_run(broken, run)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.01)])
def test_evaluate_agrees_with_the_cpu(
    command_on_device, printed, teacher, assets, precision, error
):
    """This model's head size does not suit flash, so attention is padded in bf16 too."""
    argv = "evaluate", teacher, "--input_file", assets / "phase1"
    output = command_on_device(*argv, "--precision", precision)
    ours, expected = json.loads(output.splitlines()[-1]), json.loads(printed(*argv))
    assert ours["eval_mlm_loss"] == pytest.approx(expected["eval_mlm_loss"], error)


@pytest.mark.parametrize("options", [{"store_as": "fp32"}, {"top_k": 8}], ids=["hidden", "topk"])
def test_a_cache_made_on_the_device_teaches_as_the_cpus_does(
    command_on_device, train_on_device, train, printed, teacher, assets, run, tmp_path, options
):
    options = options | {"input_file": assets / "phase1", "precision": "fp32"}
    argv = "cache-teacher", teacher, *flags(**options), "--output_dir"
    command_on_device(*argv, tmp_path / "ours")
    printed(*argv, tmp_path / "cpus")
    student = {"config_file": assets / "exact.json", "max_steps": 2}
    assert_syncs(train_on_device(teacher_cache=tmp_path / "ours", **student).succeeds(), ())
    train(teacher_cache=tmp_path / "cpus", output_dir=tmp_path / "cpu", **student).succeeds()
    assert_same_to_rounding(run, tmp_path / "cpu")


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        (hooks.leave_positions_on_the_host, "Expected all tensors to be on the same device"),
        (hooks.read_the_loss, r"_run_passes has 1 × read a value in .*, which is not allowed"),
        (hooks.pin_nothing, r"Batch.to has \d+ × copy to device in .*, which is not allowed"),
        (hooks.widen_offsets, "flash attention needs int32 offsets"),
        (hooks.save_without_waiting, "is not finite at step 1, so no snapshot was written"),
    ],
)
def test_a_planted_bug_is_caught(train_on_device, bug, complaint):
    job = train_on_device(bug=bug, max_steps=1, **BF16)
    with pytest.raises(AssertionError, match=complaint):
        assert_syncs(job.succeeds(), ())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bug": hooks.forget_new_inputs, "compile": True}, "the compiled one was off by"),
        ({"bug": hooks.fail_to_capture, "compile": True}, "failed with ZeroDivisionError"),
        ({}, "so few would not repay compiling"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_and_says_why(
    train_on_device, run, options, reason
):
    output = train_on_device(max_steps=3, **BF16, **options).succeeds().output
    assert "the step runs eagerly" in output and reason in output and "replayed" not in output
    assert len(rows(run)) == 3


def test_without_triton_a_job_says_so_and_refuses_to_compile(server, train):
    with server.forking():
        assert "since Triton is not installed" in train(max_steps=1).succeeds().output
        train(compile=True).is_refused("--compile cannot work here, since Triton is not installed")


def test_the_stand_in_for_flash_is_attention():
    torch.manual_seed(0)
    *qkv, upstream = (torch.randn(12, 2, 8).half().requires_grad_() for _ in range(4))
    offsets = torch.tensor([0, 7, 12], dtype=torch.int32)
    layout, window = (offsets, offsets, 7, 7), {"window_size_left": 2, "window_size_right": 2}
    seen = torch.block_diag(torch.ones(7, 7), torch.ones(5, 5)).triu(-2).tril(2).bool()
    expected = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in qkv), seen)
    context = flash.forward(*qkv, *layout, 0, False, False, **window)[0]
    torch.testing.assert_close(context, expected.transpose(0, 1), atol=2e-3, rtol=0)

    context, _, seed, *_ = flash.forward(*qkv, *layout, 0.25, False, False, **window)
    ours = flash.backward(upstream, *qkv, None, None, *layout, 0.25, False, seed, None, **window)
    torch.testing.assert_close(ours, torch.autograd.grad(context, qkv, upstream), atol=2e-3, rtol=0)


def test_split_heads_draw_their_own_masks_and_leave_the_shared_stream_alike(server):
    with server.forking():
        (first, after_first), (second, after_second) = on_ranks(2, hooks.attend_with_split_heads)
    assert first != second and after_first == after_second
