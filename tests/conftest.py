import json
import os
import random
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, flags, start_training
from hypothesis import settings
from s3 import WEED, S3Server

from codistill.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROW_INDEXES = tempfile.TemporaryDirectory()
os.environ.setdefault("CODISTILL_CACHE", ROW_INDEXES.name)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # No test may look for real credentials.
os.environ["NO_GCE_CHECK"] = "true"

WORDS = [a + b + c for a in "bdklmst" for b in "aeiou" for c in ("n", "r", "la", "mble")]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CLASSIC = SIZES | {"intermediate_size": 32, "max_position_embeddings": 48, "initializer_range": 0.1}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
CONFIGS = {
    "classic": CLASSIC,
    "exact": CLASSIC | NO_DROPOUT,
    "deep": CLASSIC | {"hidden_size": 24, "num_hidden_layers": 3} | NO_DROPOUT,
    "modern": CLASSIC | {"model_type": "modernbert", "local_attention": 8},
}
# The tests' expectations are written for these, so that the defaults are free to improve.
PLAIN_RECIPE = """
optimizer = "lamb"
lr_schedule = "polynomial"
weight_decay_rate = 0.01
beta1 = 0.9
beta2 = 0.999
local_init = false
dynamic_masking = false
extra_masking = 0
eval_steps = 0
burnin_steps = 0
distillation_steps = 50
distillation_weight = 1
"""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests and every case too")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    wanted, left, seen = [], [], set()
    for item in items:
        repeats = item.get_closest_marker("first_case") and item.function in seen
        (left if repeats or item.get_closest_marker("slow") else wanted).append(item)
        seen.add(item.function)
    items[:] = wanted
    config.hook.pytest_deselected(items=left)


def documents(count, seed=0, sentences=8):
    """Documents of made-up sentences, all different."""
    rng = random.Random(seed)
    return [
        [
            " ".join(rng.choices(WORDS, k=rng.randint(4, 9))).capitalize() + "."
            for _ in range(sentences)
        ]
        for _ in range(count)
    ]


def write_documents(path, texts):
    path.write_text("\n\n".join("\n".join(document) for document in texts) + "\n")
    return path


def prepare(*text, **options):
    main(["prepare", *map(str, text), *flags(**options)])
    return Path(options["output_dir"])


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Small configs, and shards for two phases with one vocabulary."""
    folder = tmp_path_factory.mktemp("assets")
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    (folder / "plain.toml").write_text(PLAIN_RECIPE)
    text = write_documents(folder / "text.txt", documents(14))
    common = {"dupe_factor": 2, "test_fraction": 0.2}
    prepare(text, output_dir=folder / "phase1", vocab_size=101, max_seq_length=24, **common)
    vocab = folder / "phase1" / "vocab.txt"
    prepare(text, output_dir=folder / "phase2", vocab_file=vocab, max_seq_length=48, **common)
    return folder


@pytest.fixture(scope="session")
def base_options(assets):
    return {
        "recipe": assets / "plain.toml",
        "input_file": assets / "phase1",
        "config_file": assets / "classic.json",
        "max_steps": 6,
        "train_batch_size": 12,
        "learning_rate": 0.02,
        "warmup_proportion": 0.2,
        "precision": "fp32",
        "log_freq": 1,
        "num_workers": 0,
    }


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(base_options, run):
    """Start a job on real ranks. Its output goes to `run` unless an option says otherwise."""

    def start(ranks=1, **options):
        return start_training(ranks, **base_options | {"output_dir": run} | options)

    return start


@pytest.fixture
def refused(capsys):
    """Run a command here, and return the one-line message with which it must stop."""

    def message(*argv):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, argv)))
        assert stop.value.code == 2
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("codistill: error: ")
        return last

    return message


@pytest.fixture
def printed(capsys):
    """Run a command here, and return its standard output."""

    def output(*argv):
        capsys.readouterr()
        main(list(map(str, argv)))
        return capsys.readouterr().out

    return output


@pytest.fixture(scope="session")
def corpus():
    folder = ROOT.parent / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("no ../shared/corpus")
    return folder


@pytest.fixture(scope="session")
def s3():
    """A real S3 server. This process, and the ranks that it starts, have its credentials."""
    if not WEED:
        pytest.skip("SeaweedFS is not installed; see CONTRIBUTING.md")
    with S3Server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="session")
def hub():
    """Fetch a model from Hugging Face, or skip the test where that is not possible."""
    from codistill.errors import InputError
    from codistill.storage.hub import locate

    def fetch(name):
        try:
            return locate(name)
        except InputError as error:
            pytest.skip(str(error))

    return fetch
