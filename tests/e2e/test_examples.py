"""The examples run as they are written."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from harness import ROOT, Ranks, assert_identical, torchrun
from PIL import Image

EXAMPLES = ROOT / "examples"


def script(rank, path, *arguments):
    sys.argv, sys.path[0] = list(map(str, (path, *arguments))), str(path.parent)
    runpy.run_path(path, run_name="__main__")


def figures(pattern, text):
    return [float(figure) for figure in re.findall(pattern, text)]


@pytest.mark.slow
def test_own_loop_under_torchrun():
    command = torchrun("--standalone", "--nproc-per-node=2", EXAMPLES / "own_loop.py")
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    accuracies = figures(r"accuracy (\d+)%", output)
    assert len(accuracies) == 2 and min(accuracies) > 80


def test_five_lines_in_a_transformers_loop(assets):
    path, tokenizer = EXAMPLES / "transformers_loop.py", f"--tokenizer={assets / 'phase1'}"
    assert path.read_text().count("  # +\n") == 5
    job = Ranks(2, script, path, assets / "text.txt", tokenizer, "--steps=20").succeeds()
    for output in job.outputs:
        task, total = figures(r"loss ([\d.]+)", output), figures(r"distillation ([\d.]+)", output)
        assert task[0] == total[0] and task[1] < total[1]


def test_distilling_a_causal_model(tmp_path, assets):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=101, n_layer=1, n_embd=32, n_head=2)
    config.initializer_range = 0.3
    transformers.GPT2LMHeadModel(config).save_pretrained(teacher := tmp_path / "teacher")
    transformers.BertTokenizer.from_pretrained(assets / "phase1").save_pretrained(teacher)
    files = EXAMPLES / "distil_gpt2.py", assets / "text.txt", tmp_path / "student"
    job = Ranks(1, script, *files, f"--teacher={teacher}", "--steps=30", "--length=16").succeeds()
    before, after = figures(r"teacher ([\d.]+)", job.output)
    assert after < 0.8 * before
    assert transformers.AutoModelForCausalLM.from_pretrained(files[2]).config.n_layer == 2


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Noise of uneven sizes, in which one colour is brighter."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for split, count in {"train": 48, "val": 15}.items():
        for number in range(count):
            pixels = random.integers(100, size=(*random.integers(20, 40, 2), 3), dtype=np.uint8)
            pixels[..., number % 3] += 100
            (kind := folder / split / f"n{number % 3}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(kind / f"{number}.JPEG")
    return folder


@pytest.mark.slow
def test_the_image_trainer_in_every_mode(pictures, tmp_path):
    small = "--small --size=16 --epochs=5 --batch_size=4 --every=4 --workers=0 --learning_rate=3"
    heads = set()
    for mode, ranks in {"plain": 2, "swap": 2, "overlap": 4, "same-data": 2}.items():
        files = EXAMPLES / "images" / "train.py", pictures, tmp_path / mode
        job = Ranks(ranks, script, *files, f"--mode={mode}", *small.split()).succeeds()
        assert figures(r"epoch 5: accuracy ([\d.]+)", job.output) == [100, 100]
        for team in (0, 1):
            weights = torch.load(tmp_path / mode / f"weight.{team}.pth")
            heads.add(weights["classifier.1.weight"].sum().item())
    assert len(heads) == 8


def test_lars_follows_its_equations():
    lars = runpy.run_path(EXAMPLES / "images" / "lars.py")["Lars"]
    matrix, zeros = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2)
    matrix.grad, zeros.grad = torch.tensor([[0.0, 2.0]]), torch.ones(1, 2)
    lars([matrix, zeros], lr=10, decay=0.1).step()
    moved = 10 * 1e-3 * 5 / (2 + 0.1 * 5) * torch.tensor([[0.3, 2.4]])
    torch.testing.assert_close(matrix, torch.tensor([[3.0, 4.0]]) - moved)
    assert_identical(zeros, torch.full((1, 2), -10.0))
