"""Teams that are jobs of their own, and meet in a folder."""

import json
import os
import shutil
import signal
from functools import partial
from itertools import pairwise

import faults
import numpy as np
import pytest
from harness import assert_identical, rows, snapshot, until, weights
from safetensors.numpy import load_file, save_file

from codistill.cli import main
from codistill.comm.store import Expected, WeightStore

SWAP = {"online_distillation": "overlap", "burnin_steps": 2, "distillation_steps": 3}
SWAP |= {"max_peer_gap": 9}


@pytest.fixture
def team(train, tmp_path):
    def start(index, ranks=1, pause=0.02, **options):
        place = {"exchange_dir": tmp_path / "exchange", "output_dir": tmp_path / str(index)}
        options = {"hook": partial(faults.slow_steps, [pause] * ranks)} | SWAP | place | options
        return train(ranks, team_index=index, **options)

    return start


def test_one_team_is_killed_and_restarted_while_the_other_loses_no_step(team, tmp_path, assets):
    def wait_for(index, peers):
        path, seen = tmp_path / str(index) / f"metrics.{index}.jsonl", []

        def reached():
            lines = path.read_text().splitlines()[-2:-1] if path.exists() else []
            seen[:] = map(json.loads, lines)
            return seen and seen[0].get("peers_in_use") == peers

        until(reached)

    files = f"{assets / 'classic.json'},{assets / 'deep.json'}"
    options = {"max_steps": 10**6, "max_staleness": 20, "config_file": files}
    survivor = team(0, ranks=2, **options)
    wait_for(0, peers=0)  # Its peer is late.
    victim = team(1, num_steps_per_checkpoint=3, **options)
    wait_for(0, peers=1)
    wait_for(1, peers=1)
    until(lambda: any((tmp_path / "1").glob("snapshots/*/snapshot.json")))
    victim.signal(0, signal.SIGKILL)
    victim.is_killed()
    wait_for(0, peers=0)
    restarted = team(1, **options)
    wait_for(0, peers=1)
    for job in (survivor, restarted):
        job.signal(0, signal.SIGTERM)
        job.is_stopped()

    assert "resuming from" in restarted.output
    table = rows(tmp_path / "0")
    assert [row["step"] for row in table] == list(range(1, len(table) + 1))
    for before, row in pairwise(table):
        fresh = before.get("peer_age", 99) <= 20
        assert fresh == bool(before.get("peers_in_use")) == (row["distillation_loss"] > 0)
    assert max(row.get("peer_age", 0) for row in table) > 20
    assert snapshot(tmp_path / "1").config(0).hidden_size == 24
    main(["export", str(tmp_path / "1"), "--team=1", f"--output_dir={tmp_path / 'model'}"])


@pytest.mark.slow
def test_a_dead_peers_weights_arrive_whole_and_get_no_younger_on_resume(team, tmp_path):
    team(1, max_steps=5, swap_precision="fp32", pause=0).succeeds()
    for stop in (40, 45):
        team(0, max_steps=45, steps_this_run=stop, max_staleness=999).succeeds()
    state = snapshot(tmp_path / "0").read(0, "state")
    theirs = weights(tmp_path / "1")
    assert_identical({name: state[f"codistiller.peer.1.{name}"] for name in theirs}, theirs)
    ages = [row["peer_age"] for row in rows(tmp_path / "0", key="peer_age")]
    assert ages == list(range(len(ages))) and len(ages) > 5


def test_three_jobs_and_a_file_of_another_model(team, tmp_path, assets):
    team(1, num_teams=3, pause=0).succeeds()
    team(2, num_teams=3, pause=0, config_file=assets / "deep.json").succeeds()
    output = team(0, num_teams=3, max_steps=30).succeeds().output
    assert output.count("team.2.safetensors: it has another model or vocabulary") == 1
    assert rows(tmp_path / "0")[-1]["peers_in_use"] == 1


@pytest.mark.slow
def test_a_peer_that_predicts_much_worse_teaches_nothing(team, tmp_path, s3):
    place = {"exchange_dir": s3.url(), "max_peer_gap": None, "max_staleness": 999}
    team(1, max_steps=3, learning_rate=0, pause=0, **place).succeeds()
    options = {"max_steps": 60, "burnin_steps": 30, "optimizer": "adam"} | place
    output = team(0, 2, tensor_parallel_size=2, **options).succeeds().output
    alone = {"exchange_dir": tmp_path / "nobody", "output_dir": tmp_path / "alone", "pause": 0}
    team(0, 2, tensor_parallel_size=2, **options | alone).succeeds()

    assert output.count("team 1 predicts over 2% worse") == 1
    assert rows(tmp_path / "0")[-1]["peer_age"] > 0 == rows(tmp_path / "0")[-1]["peers_in_use"]
    assert_identical(weights(tmp_path / "0"), weights(tmp_path / "alone"))


def test_a_new_run_does_not_meet_an_old_runs_teams(team, tmp_path):
    team(0, pause=0).succeeds()
    published = (path := tmp_path / "exchange" / "team.0.safetensors").read_bytes()
    team(0, output_dir=tmp_path / "new", seed=1).is_refused("holds another run")
    (tmp_path / "exchange" / "teams" / "0.start.json").unlink()
    team(0, output_dir=tmp_path / "new", seed=1).is_refused("this job did not write teams/0.json")
    assert path.read_bytes() == published


def test_a_run_that_moves_leaves_the_users_files_of_the_same_names(team, tmp_path):
    team(0, steps_this_run=1, pause=0).succeeds()
    (moved := tmp_path / "moved" / "teams").mkdir(parents=True)
    (moved / "0.json").write_text('{"players": 11}')
    save_file({"mine": np.ones(3)}, path := moved.with_name("team.0.safetensors"))
    output = (
        team(0, exchange_dir=moved.parent, burnin_steps=3, allow_changes="all").succeeds().output
    )
    assert "a file that no team wrote" in output and "is not a team's file" in output
    assert "mine" in load_file(path) and "players" in (moved / "0.json").read_text()


def make_reads_hang(rank):
    WeightStore._look = lambda *_: faults.hang()


def test_a_folder_that_hangs_stalls_nothing(team, tmp_path):
    team(0, hook=make_reads_hang).succeeds()
    assert len(rows(tmp_path / "0")) == 6


@pytest.mark.slow
def test_two_jobs_cannot_be_one_team_or_share_an_output(team, tmp_path):
    first = team(0, max_steps=10**6)
    until((tmp_path / "0" / "metrics.0.jsonl").exists)
    twin, lodger = team(0, output_dir=tmp_path / "twin"), team(1, output_dir=tmp_path / "0")
    twin.is_refused("another job is team 0", "its own --team_index")
    lodger.is_refused("give each team its own --output_dir")
    first.signal(0, signal.SIGTERM)
    first.is_stopped()


def rewrite(path, weights=None, **changes):
    tensors = load_file(path)
    about = json.dumps(json.loads(tensors["about"].tobytes()) | changes).encode()
    tensors["about"] = np.frombuffer(about, np.uint8)
    save_file(tensors | ({} if weights is None else {"weights": weights}), path)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 9), "half-written"),
        (lambda path: path.write_bytes(b""), "half-written"),
        (lambda path: path.write_text("some notes"), "not this run's weights"),
        (lambda path: save_file({"other": np.zeros(3)}, path), "not this run's weights"),
        (lambda path: rewrite(path, np.zeros(40, np.uint8)), "fails its checksum"),
        (lambda path: rewrite(path, team=0), "team 0 wrote it"),
        (lambda path: rewrite(path, format=2), "a newer codistill"),
        (lambda path: rewrite(path, weight_format=["?"]), "not this run's weights"),
        (lambda path: (path.unlink(), path.mkdir()), "Is a directory"),
    ],
)
def test_a_bad_file_is_ignored_with_one_warning_until_it_is_mended(
    tmp_path, caplog, damage, phrase
):
    expected = dict.fromkeys([0, 1], Expected("model", {"bf16": 40}))
    ours, theirs = (WeightStore(tmp_path, team, expected) for team in (0, 1))
    path, payload = tmp_path / "team.1.safetensors", np.arange(40, dtype=np.uint8)
    theirs._write(payload, "bf16", 1)
    damage(path)
    ours._look(), ours._look()
    (warning,) = caplog.messages
    assert phrase in warning and str(path) in warning
    assert not ours._arrived

    shutil.rmtree(path, ignore_errors=True)
    theirs.publish(payload, "bf16", 2)
    messages = {}
    until(lambda: messages.update(ours.collect()) or messages)
    assert (messages[1].weights == payload).all()
