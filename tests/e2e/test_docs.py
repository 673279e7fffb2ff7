"""The manual's commands run, its reference is current, and everything that it names exists."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

import pytest
import torch
import transformers
from harness import ROOT, Ranks, free_port, rows

from codistill.cli import COMMANDS, main
from codistill.options.fields import fields

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# The first always runs, so it is not the one that needs a server.
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"), key=lambda p: (p.name == "bucket.md", p))
FENCE = re.compile(r"^(<!-- not tested: .*\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
# These go after the page's own flags, and so override them and any recipe.
TEST_SIZE = {
    "prepare": "--num_workers=1",
    "distill": "--max_steps=4 --num_workers=0",
    "train": "--max_steps=4 --burnin_steps=1 --distillation_steps=2 --train_batch_size=8 "
    "--gradient_accumulation_steps=1 --num_eval_examples=16 --num_workers=0",
}
OTHER_PROGRAMS_FLAGS = """
    --nproc-per-node --nnodes --node-rank --master-addr --master-port --standalone --max-restarts
    --shutdown-timeout --signals-to-handle --nodes --ntasks --ntasks-per-node --gpus-per-node
    --cpus-per-task --cpus-per-gpu --time --signal --constraint --upgrade-package --basetemp
    --array --all --help --help-all --no_NAME --yes --prefix --channel --clear-soft-delete
""".split()  # noqa: SIM905


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """The language and text of each code block, except those marked as not tested."""
    return [(kind, text) for marked, kind, text in FENCE.findall(page.read_text()) if not marked]


def shrunk(script):
    """The same commands at a size that suits a test."""
    lines = []
    for line in script.replace("\\\n", " ").splitlines():
        if command := re.search(r"\bcodistill ([\w-]+)", line):
            words, ending = re.fullmatch(r"(.*?)( +(?:[&|>#].*))?", line).groups("")
            line = f"{words} {TEST_SIZE.get(command[1], '')}{ending}"
        lines.append(line)
    script = re.sub(r"--master-port \d+", f"--master-port {free_port()}", "\n".join(lines))
    return re.sub(
        r"torchrun --nproc-per-node \d+", "torchrun --standalone --nproc-per-node 2", script
    )


def run_in(rank, folder, function, *arguments):
    os.chdir(folder)
    function(*arguments)


def run_alone(folder, function, *arguments):
    """In a forked process, which saves the seconds that importing torch takes."""
    Ranks(1, run_in, folder, function, *arguments, env=lambda rank: {}).succeeds()


def run_shell(script, folder):
    # A bare `wait` would hide the failure of a job in the background.
    wait = 'wait() { for job in "${started[@]}"; do builtin wait "$job"; done; started=(); }'
    script = re.sub(r"(?m) &$", " & started+=($!)", script)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["bash", "-euo", "pipefail", "-c", f"{wait}\n{script}"]
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as shell:
        try:
            assert shell.wait(300) == 0, script
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)


def run_commands(script, folder):
    lines = shrunk(script).splitlines()
    if not all(re.fullmatch(r"codistill [^$&|<>*;]*", line) for line in lines):
        return run_shell("\n".join(lines), folder)
    for line in lines:
        _, command, *words = shlex.split(line, comments=True)
        run_alone(folder, main, [command, *words])
        if command == "sample-text":  # The first part is enough, and far quicker to train on.
            text = folder / words[0]
            text.write_text("".join(text.read_text().splitlines(keepends=True)[:1500]))


@pytest.mark.parametrize("page", TUTORIALS, ids=name)
@pytest.mark.first_case
def test_a_tutorial_runs(page, tmp_path, request):
    bucket = request.getfixturevalue("s3").url() if page.name == "bucket.md" else None
    for kind, text in blocks(page):
        text = text.replace("s3://my-bucket", bucket) if bucket else text
        if kind == "sh":
            run_commands(text, tmp_path)
        elif kind == "python":
            run_alone(tmp_path, exec, text, {})
        elif kind == "toml":
            (tmp_path / re.match(r"# (\S+)\n", text)[1]).write_text(text)
        else:
            assert kind == "text", f"a block of {kind!r} is neither run nor marked as not tested"
    assert list(tmp_path.rglob("*.safetensors")), "the tutorial trained nothing"


def test_a_failure_in_the_background_fails_a_tutorial(tmp_path):
    with pytest.raises(AssertionError):
        run_commands("false &\ntrue &\nwait", tmp_path)


@pytest.mark.slow
def test_the_readmes_job(tmp_path, assets):
    (commands,) = (text for _, text in blocks(ROOT / "README.md") if "torchrun" in text)
    for old, new in {
        'pip install ".[hf]"': "",
        "my_texts/": str(assets / "text.txt"),
        "--config_file modern-base": "--config_file modern-tiny",
    }.items():
        assert old in commands
        commands = commands.replace(old, new)
    run_commands(commands, tmp_path)
    assert rows(tmp_path / "runs" / "base", 1)[-1]["cross_team_bytes"] > 0
    assert transformers.AutoModel.from_pretrained(tmp_path / "model").config.hidden_size == 128


def library_snippet(rank):
    import codistill

    torch.manual_seed(rank)
    model = torch.nn.Linear(4, 3)
    names = {"codistill": codistill, "model": model, "F": torch.nn.functional}
    names["DDP"] = torch.nn.parallel.DistributedDataParallel
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    names["batches"] = [(torch.randn(5, 4), torch.randint(3, (5,)))] * 1001
    exec(next(text for kind, text in blocks(ROOT / "README.md") if kind == "python"), names)
    assert names["co"].bytes_sent == 4 * 15


def test_the_readmes_python():
    Ranks(2, library_snippet).succeeds()


def test_the_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text() == text, "run python docs/generate.py"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.fixture(scope="module")
def known_flags():
    known = set(OTHER_PROGRAMS_FLAGS)
    for command in COMMANDS:
        for flag in fields(import_module(f"codistill.cli.{command.replace('-', '_')}").Config):
            known |= {f"--{flag}", f"--no_{flag}"}
    for script in (*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/**/*.py")):
        known.update(re.findall(r'"(--[\w-]+)"', script.read_text()))
    return known


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_named_flags_exist(page, known_flags):
    # A name that ends in * stands for several, and is left out.
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*+(?!\*)", page.read_text())) - known_flags
    if page.name == "migrating.md":
        older = "".join(path.read_text() for path in ROOT.glob("codistill/compat/*.py"))
        named = {flag for flag in named if not re.search(rf"\b{flag[2:]}\b", older)}
    if page.name == "CHANGELOG.md":
        named -= set(re.findall(r"`(--\w+)`[^|]* removed \|", page.read_text()))
    assert not named


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_named_paths_exist(page):
    folders = r"codistill|tests|benchmarks|examples|launch|bert|docs|\.ci"
    named = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*[\w/]", page.read_text())
    assert not [path for path in named if not (ROOT / path).exists()]
