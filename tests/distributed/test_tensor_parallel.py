"""With `--tensor_parallel all`, a group of ranks gives what one rank would, to rounding."""

import json
import re
import resource
import signal
import weakref
from collections import Counter

import pytest
import torch
from conftest import CLASSIC, NO_DROPOUT
from harness import assert_same_run, flags, on_ranks, rows, snapshot, start_training, weights
from modes import ADAM, FSDP, OVERLAP, SWAP, TOP_K, TP, TP_ALL, assert_same_to_rounding
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import codistill
from codistill.data.rows import Rows
from codistill.job import launch
from codistill.models.batch import Batch
from codistill.models.build import build_model
from codistill.models.config import parse_config
from codistill.parallel.replica import ParallelDims

# Half of a width does not divide by three, so FSDP cuts unevenly.
SIZES = CLASSIC | {"hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 44}
MODERN = SIZES | {"model_type": "modernbert", "local_attention": 8}
CONFIGS = {
    "classic": SIZES,
    "exact": SIZES | NO_DROPOUT,
    "modern": MODERN,
    "modern-dropout": MODERN
    | {"attention_dropout": 0.1, "mlp_dropout": 0.2, "embedding_dropout": 0.1}
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "teacher": SIZES | {"hidden_size": 24, "num_hidden_layers": 3},
}
MUON = ADAM | {"optimizer": "muon", "ema_decay": 0.7}
STREAM = {"diloco_steps": 2, "diloco_bits": 4, "diloco_fragments": 2}
EXACT_OVERLAP = OVERLAP | {"swap_precision": "fp32"}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, values in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return {name: folder / f"{name}.json" for name in CONFIGS}


@pytest.fixture(scope="module")
def teacher(base_options, configs, tmp_path_factory):
    run = tmp_path_factory.mktemp("teacher")
    options = {"config_file": configs["teacher"], "output_dir": run, "max_steps": 2}
    start_training(1, **base_options | options).succeeds()
    return run


def assert_matches(run, plain):
    assert_same_to_rounding(run, plain)
    for name in ("tokens_seen", "grad_norm"):
        ours, theirs = ([row[name] for row in rows(each)] for each in (run, plain))
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("groups", "shards", "config", "options"),
    [
        (1, 4, "classic", {"max_grad_norm": 0.1, "train_batch_size": 3}),
        (2, 2, "modern-dropout", ADAM | {"checkpoint_activations": True}),
        (3, 2, "classic", FSDP | MUON | {"gradient_accumulation_steps": 2}),
        (2, 2, "classic", EXACT_OVERLAP | {"optimizer": "bert_adam"}),
        (2, 2, "modern", TOP_K | STREAM | {"optimizer": "bert_lamb"}),
        (4, 2, "classic", FSDP | SWAP | {"diloco_steps": 4}),
    ],
    ids=["lamb", "adam", "fsdp-muon", "overlap", "logit-streaming", "fsdp-swap-diloco"],
)
@pytest.mark.first_case
def test_a_group_matches_one_rank(train, run, tmp_path, configs, groups, shards, config, options):
    """Dropout draws the same masks too."""
    options = options | {"config_file": configs[config], "eval_steps": 4, "eval_batch_size": 7}
    train(groups, output_dir=tmp_path / "plain", **options | {"fsdp": False}).succeeds()
    job = train(groups * shards, **options | TP_ALL | {"tensor_parallel_size": shards}).succeeds()
    assert "Warning" not in job.output
    assert_matches(run, tmp_path / "plain")


def test_a_separate_job_ends_with_the_shared_weights(train, run, tmp_path, configs):
    options = {"exchange_dir": tmp_path / "exchange", "team_index": 0, "diloco_steps": 2}
    train(2, config_file=configs["modern"], **options, **TP_ALL).succeeds()
    shared = snapshot(run).read(0, "state")["rounds.weights"]
    final = torch.cat([weight.flatten() for weight in weights(run).values()])
    assert rows(run)[-1]["round"] > 0 and torch.equal(shared.sort().values, final.sort().values)


@pytest.mark.slow
def test_a_teacher_is_split_beside_the_student_and_in_stages(train, tmp_path, configs, teacher):
    options = {"config_file": configs["classic"], "teacher": teacher, "hidden_weight": 0.5}
    options |= {"max_steps": 3}
    train(1, output_dir=tmp_path / "plain", **options).succeeds()
    for ranks in (0, 4):
        run = tmp_path / str(ranks)
        train(2 + ranks, output_dir=run, teacher_ranks=ranks, **options, **TP_ALL).succeeds()
        assert_matches(run, tmp_path / "plain")


@pytest.mark.slow
def test_a_snapshot_moves_between_layouts(train, run, tmp_path, configs):
    options = {"config_file": configs["exact"], "ema_decay": 0.7}
    train(1, output_dir=tmp_path / "plain", **options).succeeds()
    four = TP_ALL | {"tensor_parallel_size": 4}
    layouts = [(1, {}), (2, TP_ALL), (2, TP | FSDP), (4, TP_ALL | FSDP), (4, four), (1, {})]
    for stop, (ranks, layout) in enumerate(layouts, 1):
        train(ranks, steps_this_run=stop, **options, **layout).succeeds()
    assert_same_to_rounding(run, tmp_path / "plain")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "c10d" in operation.namespace:
            self.collectives[operation.name()] += 1
        return operation(*args, **kwargs or {})


def collectives_in_the_layers(rank):
    dims = ParallelDims(
        codistill.split(1, tensor_parallel_size=2), torch.device("cpu"), layer_shards=2
    )
    batch, counts = Batch.pack(*Rows.filler()), []
    for kind in ("classic", "modern-dropout"):
        config = parse_config(CONFIGS[kind] | {"vocab_size": 101, "num_hidden_layers": 3}, "test")
        model = dims.place(build_model(config))
        x = torch.randn(len(batch.input_ids), 16, requires_grad=True)
        with Operations() as forward:
            y = model.encode(x, batch, range(3))
        with Operations() as backward:
            y.sum().backward()
        counts += [forward.collectives, backward.collectives]
    return counts


def test_a_layer_takes_two_all_reduces_forward_and_two_backward():
    for counts in on_ranks(2, collectives_in_the_layers):
        assert counts == [{"c10d::allreduce_": 2 * 3}] * 4


class LiveBytes(TorchDispatchMode):
    """The most memory that tensors held at once. Views of a mapped file do not count."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local parts.
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_sparse:
                self.add(tensor.untyped_storage())
        return result

    def add(self, storage):
        if storage.resizable() and id(storage) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(self.live.values()))


def print_peak(rank):
    def run_rank(config, inner=launch.run_rank):
        with LiveBytes() as memory:
            inner(config)
        print(f"live bytes {memory.peak}", flush=True)

    launch.run_rank = run_rank


@pytest.mark.slow
def test_no_rank_holds_a_whole_model(train, run, tmp_path, configs):
    """From start to end: a fresh model, a snapshot, a resumed one, and then that as a teacher."""
    wide = SIZES | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}
    (tmp_path / "wide.json").write_text(json.dumps(wide))
    four = TP_ALL | {"tensor_parallel_size": 4, "train_batch_size": 1, "num_eval_examples": 1}

    def peaks(ranks, **options):
        job = train(ranks, hook=print_peak, **four | options).succeeds()
        size = sum(weight.nbytes for weight in weights(run).values())
        return [int(re.search(r"live bytes (\d+)", output)[1]) / size for output in job.outputs]

    for stop in (1, 2):  # Unsharded, the weights, the gradients and two moments would take 4.
        shares = peaks(4, config_file=tmp_path / "wide.json", steps_this_run=stop, **ADAM)
        assert all(1 < share < 1.6 for share in shares), shares
    swapping = ADAM | SWAP | {"burnin_steps": 0, "max_steps": 2, "output_dir": tmp_path / "teams"}
    shares = peaks(8, config_file=tmp_path / "wide.json", **swapping)
    assert max(shares[1:4] + shares[5:]) < 1.85, shares  # A peer adds a quarter. Leaders hold more.
    taught = {"config_file": configs["classic"], "teacher": run, "max_steps": 1}
    shares = peaks(4, output_dir=tmp_path / "beside", **taught)
    assert all(0.25 < share < 0.4 for share in shares), shares
    stages = {"tensor_parallel_size": 2, "teacher_ranks": 4}
    shares = peaks(6, output_dir=tmp_path / "stages", **taught, **stages)
    assert all(0.25 < share < 0.4 for share in shares[2:]) and max(shares[:2]) < 0.1, shares


def limit_file_size(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.slow
def test_a_disk_that_fills_while_shards_are_joined_loses_nothing(train, run, tmp_path, configs):
    options = TP_ALL | {"config_file": configs["classic"], "max_steps": 2}
    train(2, output_dir=tmp_path / "whole", **options).succeeds()
    train(2, steps_this_run=1, **options).succeeds()
    train(2, hook=limit_file_size, **options).is_refused("cannot write", "File too large")
    train(2, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {"tensor_parallel_size": 3}, "num_attention_heads is 4.*size of 2 or 4, or"),
        ({"intermediate_size": 33}, {}, "intermediate_size is 33, .* use --tensor_parallel voc"),
        (
            {"num_attention_heads": 8, "intermediate_size": 8},
            {"tensor_parallel_size": 8},
            "the teacher .* is 4",
        ),
        ({}, {"teacher_ranks": 3}, "--teacher_ranks must be a multiple of 2, not 3"),
        ({}, {"teacher_ranks": 8}, "--teacher_ranks 8 is more than the teacher's 3 layers can use"),
    ],
)
def test_what_does_not_divide_is_refused(
    refused, base_options, run, tmp_path, teacher, values, options, message
):
    (tmp_path / "odd.json").write_text(json.dumps(SIZES | values))
    given = {"config_file": tmp_path / "odd.json", "teacher": teacher, "output_dir": run}
    assert re.search(message, refused("train", *flags(**base_options | TP_ALL | given | options)))
    assert not run.exists()


def test_the_dry_run_counts_a_ranks_share(printed, base_options, run, tmp_path):
    large = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    (tmp_path / "large.json").write_text(json.dumps(large))
    options = base_options | {"config_file": tmp_path / "large.json", "output_dir": run}

    def dry_run(**layout):
        text = printed("train", *flags(**options, **layout, dry_run=True))
        return text, float(re.search(r"memory +([\d.]+) GiB", text)[1])

    text, split = dry_run(**TP_ALL | {"tensor_parallel_size": 4}, link_mbps=100)
    assert 0.15 < split / dry_run()[1] < 0.3
    assert "as 1 × 12 on each group of 4 ranks" in text and "not measured" in text
