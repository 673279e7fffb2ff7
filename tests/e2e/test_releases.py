"""What a release stored still opens, its runs resume, and its signatures still hold.

Each folder in releases/ was written by that release's own code; see releases/record.py. These tests
use only the command line, the public API and the documented formats, so that no change to the
internals is a reason to change them.
"""

import dataclasses
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import torch
from harness import ROOT, Ranks, assert_identical, main, rows, snapshot, until, untimed
from releases.signatures import public_api
from safetensors.torch import load_file


def read(path):
    return json.loads(Path(path).read_text())


RELEASES = sorted(path.parent for path in ROOT.glob("tests/releases/*/commands.json"))
COMMANDS = {release: read(release / "commands.json") for release in RELEASES}
SURFACES = {release: read(release / "surface.json") for release in RELEASES}

# CHANGELOG.md has the step to take for each.
REMOVED_KEYWORDS = {"tensorboard", "apex", "peer_precision", "swap_pull", "fixed_shapes"}
REMOVED_SCRIPTS = {"launch/gpu.sh"}

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def every(records, key):
    """One test for each entry under `key` in each release's record."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release, record in records.items()
        for name in record[key]
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Work in a fresh copy of the release's files, where its commands' relative paths hold."""
    with tarfile.open(release / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def _command(rank, words):
    main(words)


def start(command, ranks=1):
    return Ranks(ranks, _command, command.split())


def newest(run):
    return max(Path(run).glob("snapshots/*/snapshot.json")).parent


def known_to(theirs, ours):
    """`ours` without the keys that it has added, at any depth."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: known_to(theirs[key], ours[key]) for key in theirs if key in ours}
    return ours


def assert_keeps(ours, theirs):
    assert known_to(theirs, ours) == theirs


def assert_same_records(run):
    ours, theirs = (read(newest(each) / "snapshot.json") for each in (run, Path("expected", run)))
    assert ours["files"].keys() >= theirs["files"].keys()
    assert ours["position"] == theirs["position"]
    assert_keeps(ours["settings"]["data"], theirs["settings"]["data"])
    for name in ("model", "teacher", "optimizer", "learning_rate", "max_steps"):
        assert ours["settings"][name] == theirs["settings"][name]


def assert_same_row(ours, theirs, tolerance=1e-4):
    for key, value in untimed(theirs).items():
        # On another processor, rounding may turn a near tie between two guesses.
        slack = 0.05 if "accuracy" in key or "agreement" in key else tolerance / 100
        assert ours[key] == pytest.approx(value, rel=tolerance, abs=slack), (key, ours, theirs)


def assert_ends_as_the_release_did(run):
    assert_same_records(run)
    expected = Path("expected", run)
    settings = read(expected / "run.json")["settings"]
    half = settings["precision"] == "fp16"
    for team in range(settings["num_teams"]):
        for ours, theirs in zip(
            *(rows(each, team, "step") for each in (run, expected)), strict=True
        ):
            # The release began DiLoCo by sending the weights, and not a digest of 32 bytes.
            if settings["diloco_steps"] and "cross_team_bytes" in theirs:
                assert ours["cross_team_bytes"] <= theirs.pop("cross_team_bytes") + 32
            assert_same_row(ours, theirs, 1e-2 if half else 1e-4)
        part = f"team.{team}.model.safetensors"
        ours, theirs = (load_file(newest(each) / part) for each in (run, expected))
        # The key bias has no true gradient, and Adam magnifies the rounding noise in its place.
        for name in [name for name in theirs if name.endswith("key.bias")]:
            del ours[name], theirs[name]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 if half else 1e-4)


def test_every_release_is_recorded():
    assert {"782ff83", "affe0b2"} <= {release.name for release in RELEASES}


@every(COMMANDS, "runs")
def test_a_killed_run_resumes_and_ends_as_the_release_did(release, name, stored):
    job, run = COMMANDS[release]["runs"][name], Path("runs", name)
    markers = run.glob("snapshots/*/snapshot.json")
    saved = max((read(marker)["position"]["step"] for marker in markers), default=0)
    kept = [row for row in rows(run, key="step") if row["step"] <= saved]
    command = job["command"]
    if name == "phase2-not-begun":  # A phase that begins now would mix its two --input_file.
        command = command.replace("--input_file shards", "")
    start(command, job["ranks"]).succeeds()
    assert_ends_as_the_release_did(run)
    # A run that began again would have the same losses, but other timings.
    assert rows(run, key="step")[: len(kept)] == kept


@pytest.mark.parametrize("release", [ROOT / "tests/releases/affe0b2"], ids=["affe0b2"])
def test_a_run_that_began_with_fixed_shapes_resumes_at_its_place(release, stored):
    """The flag changed nothing that a run stores, besides its own entry."""
    saved, given = snapshot("runs/fast"), {"fixed_shapes": True}
    dataclasses.replace(
        saved, settings=saved.settings | given, options=saved.options | given
    ).commit()
    record = Path("runs/fast/run.json")
    record.write_text(record.read_text().replace('"fixed_shapes": false', '"fixed_shapes": true'))
    job = start(COMMANDS[release]["runs"]["fast"]["command"] + " --fixed_shapes").succeeds()
    assert "--fixed_shapes has been removed" in job.output
    assert_ends_as_the_release_did(Path("runs/fast"))


@pytest.mark.slow
@pytest.mark.parametrize("release", [ROOT / "tests/releases/782ff83"], ids=["782ff83"])
def test_a_run_that_pulls_goes_on_alike_when_it_is_sharded(release, stored):
    """No new run may have `--swap_pull`, so only a stored one can show this."""
    command = COMMANDS[release]["runs"]["pull-in-flight"]["command"]
    shutil.copytree("runs/pull-in-flight", "sharded")
    start(command, ranks=4).succeeds()
    start(f"{command} --fsdp --output_dir sharded", ranks=4).succeeds()
    part = "team.1.model.safetensors"
    ours, whole = (load_file(newest(each) / part) for each in ("sharded", "runs/pull-in-flight"))
    torch.testing.assert_close(ours, whole, rtol=0, atol=1e-4)


@every_release
def test_a_separate_job_learns_from_the_weights_that_the_release_published(release, stored):
    job, metrics = start(COMMANDS[release]["exchange"]), Path("team0/metrics.0.jsonl")
    try:
        until(lambda: metrics.exists() and '"peer_age"' in metrics.read_text())
    finally:
        job.signal(0, signal.SIGTERM)
        job.is_stopped()
    state = load_file(newest("team0") / "team.0.state.safetensors")
    # A job that is one team saves it as its snapshot's first part, whatever its index.
    published = load_file(newest("expected/team1") / "team.0.model.safetensors")
    assert "codistiller.peer.installed.1" in state
    for name, weight in published.items():
        sent = weight.bfloat16() if weight.ndim > 1 else weight
        assert_identical(state[f"codistiller.peer.1.{name}"].float(), sent.float())


@every_release
@pytest.mark.slow
def test_a_comparison_goes_on(release, stored):
    begun = Path("comparison/runs").glob("*/metrics.0.jsonl")
    before = {metrics: metrics.read_text() for metrics in begun}
    start(COMMANDS[release]["compare"]).succeeds()
    assert [path.read_text().startswith(text) for path, text in before.items()] == [True, True]
    ours, theirs = (
        read(f"{each}/comparison.json")["methods"] for each in ("comparison", "expected")
    )
    assert list(ours) == list(theirs)
    for name, method in theirs.items():
        assert_same_row(ours[name]["runs"][0], method["runs"][0])


@every_release
def test_report_shows_a_runs_latest_losses(stored, printed):
    printed("report", "runs/phase2", "--output_dir=page")
    for team in (0, 1):
        for key in ("mlm_loss", "eval_mlm_loss"):
            latest = rows("runs/phase2", team, key)[-1][key]
            assert f"{latest:.3f}" in Path("page/index.html").read_text()


@every_release
def test_report_shows_a_comparisons_final_losses(stored, printed):
    printed("report", "expected/comparison.json", "--output_dir=page")
    for method in read("expected/comparison.json")["methods"].values():
        assert f"{method['runs'][0]['loss'][-1]:.3f}" in Path("page/index.html").read_text()


@every_release
def test_inspect_finds_the_shards_and_snapshots_sound(stored, capsys):
    snapshots = {str(marker.parent) for marker in Path("runs").glob("*/snapshots/*/snapshot.json")}
    for path in ("shards", *sorted({Path(each).parents[1] for each in snapshots})):
        with pytest.raises(SystemExit) as stop:
            main(["inspect", str(path)])
        assert stop.value.code == 0
    assert snapshots <= set(capsys.readouterr().out.split())


@every_release
@pytest.mark.parametrize("model", ["phase1 --team=1", "expected/export"])
def test_evaluate_gives_the_same_figures(model, stored, printed):
    figures = json.loads(printed("evaluate", *model.split(), "--input_file=shards"))
    assert_same_row(figures, read("expected/evaluation.json"))


@every_release
def test_export_writes_the_same_model(stored, printed):
    printed("export", "phase1", "--team=1", "--output_dir=export")
    folders = Path("export"), Path("expected/export")
    assert set(os.listdir(folders[0])) >= set(os.listdir(folders[1]))
    assert_keeps(*(read(each / "config.json") for each in folders))
    assert_identical(*(load_file(each / "model.safetensors") for each in folders))


@every_release
def test_the_public_api_takes_the_same_calls(release):
    def positional(parameters):
        return [name for name, kind in parameters.items() if kind.startswith("positional")]

    api, released = public_api(), SURFACES[release]["api"]
    assert api.keys() >= released.keys()
    for name, theirs in released.items():
        if theirs is not None:
            assert api[name].keys() >= theirs.keys() - REMOVED_KEYWORDS, name
            assert positional(api[name])[: len(positional(theirs))] == positional(theirs), name
            added = [kind for key, kind in api[name].items() if key not in theirs]
            assert all(" = " in kind or kind.startswith("variadic") for kind in added), name


@every_release
def test_every_recipe_and_preset_is_found(release, stored, printed):
    surface = SURFACES[release]
    choices = [f"--recipe={name} --config_file=classic.json" for name in surface["recipes"]]
    choices += [f"--config_file={name}" for name in surface["presets"]]
    for choice in choices:
        words = f"train --input_file=shards --output_dir=new --dry_run {choice}".split()
        assert "parameters" in printed(*words), choice


@every_release
def test_every_script_is_there(release):
    for name, script in SURFACES[release]["scripts"].items():
        if name in REMOVED_SCRIPTS:
            continue
        assert (ROOT / name).is_file(), name
        assert os.access(ROOT / name, os.X_OK) or not script["executable"], name
