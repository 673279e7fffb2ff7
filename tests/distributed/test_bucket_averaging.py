"""Separate jobs that average their weights through a folder or a real S3 server."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import faults
import fsspec
import numpy as np
import pytest
import torch
from harness import assert_identical, rows, snapshot, until, weights
from s3 import S3Server
from safetensors.numpy import load

from codistill.storage.store import Store
from codistill.storage.urls import location
from codistill.sync.ledger import Ledger, Update

OUTER = {"diloco_steps": 6, "diloco_lr": 0.9, "diloco_momentum": 0.4, "diloco_deadline": 20}
ENDLESS = {"max_steps": 10**6, "warmup_proportion": 0, "learning_rate": 2e-3, "diloco_bits": 2}


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return request.getfixturevalue("s3").url() if request.param == "s3" else tmp_path / "exchange"


@pytest.fixture
def team(train, tmp_path):
    def start(index, ranks=1, pause=0.02, **options):
        own = {"exchange_dir": tmp_path / "exchange", "output_dir": tmp_path / str(index)}
        own |= {"hook": partial(faults.slow_steps, [pause] * ranks), "optimizer": "adam"}
        return train(ranks, team_index=index, **OUTER | own | options)

    return start


def records(place):
    system, path = fsspec.url_to_fs(str(place), use_listings_cache=False, skip_instance_cache=True)
    return [json.loads(system.cat(name)) for name in sorted(system.glob(f"{path}/rounds/*.json"))]


def counted(record):
    return {member["team"] for member in record["members"] if member["share"]}


def await_round_of(place, teams):
    before = len(records(place))
    until(lambda: any(counted(record) == teams for record in records(place)[before:]))


def stop(*jobs):
    for job in jobs:
        job.signal(0, signal.SIGTERM)
    return [job.is_stopped().output for job in jobs]


def assert_one_history(tmp_path, teams):
    checksums = {}
    for index in teams:
        for row in rows(tmp_path / str(index), index):
            assert checksums.setdefault(row["round"], row["shared_crc32"]) == row["shared_crc32"]


def replayed(place):
    """The shared weights, from the documented files and the method's equations in fp64."""
    system, path = fsspec.url_to_fs(str(place), skip_instance_cache=True)

    def values(pattern):
        (name,) = system.glob(f"{path}/{pattern}.safetensors")
        return load(system.cat(name))["weights"].view(np.float32).astype(np.float64)

    shared, velocity = values("weights/00000000.*"), 0
    for record in records(place)[1:]:
        members = [each for each in record["members"] if not each["fault"]]
        changes = [values(f"updates/{record['round']:08}/team.{m['team']}.*") for m in members]
        mean = np.average(changes, axis=0, weights=[each["tokens"] for each in members])
        velocity = 0.4 * velocity + mean
        shared = shared + 0.9 * (mean + 0.4 * velocity)
    return shared


def meet_at_the_start(folder, pauses, rank):
    """Without this, a quick job could finish before the other had loaded."""
    from codistill.training.loop import Trainer

    def patched(self, inner=Trainer.train):
        (folder / f"ready.{self.team}").touch()
        until(lambda: len(list(folder.glob("ready.*"))) == 2)
        return inner(self)

    Trainer.train = patched
    faults.slow_steps(pauses, rank)


@pytest.mark.first_case
def test_a_slow_team_gives_fewer_steps_and_both_end_with_the_methods_weights(
    team, tmp_path, place, printed
):
    options = {
        "exchange_dir": place,
        "max_steps": 48,
        "warmup_proportion": 0,
        "learning_rate": 2e-3,
    }
    hook = partial(meet_at_the_start, tmp_path)
    slow = team(1, 2, fsdp=True, hook=partial(hook, [0.25] * 2), seed=7, **options)
    team(0, hook=partial(hook, [0.05]), **options).succeeds()
    slow.succeeds()

    final = weights(tmp_path / "0")
    assert_identical(final, weights(tmp_path / "1"))
    assert_one_history(tmp_path, (0, 1))
    shared = snapshot(tmp_path / "0").read(0, "state")["rounds.weights"]
    assert_identical(
        shared.sort().values, torch.cat([w.flatten() for w in final.values()]).sort()[0]
    )
    members = [member for record in records(place) for member in record["members"]]
    assert not any(member["fault"] for member in members), members
    np.testing.assert_allclose(shared, replayed(place), atol=1e-5)
    fast, slower = (sum(m["steps"] for m in members if m["team"] == n) for n in (0, 1))
    assert fast == len(rows(tmp_path / "0")) == 48 and 0 < slower < 36
    assert rows(tmp_path / "1", 1)[-1]["step"] == 48

    header, *lines = printed("status", place).splitlines()
    assert header.split()[:2] == ["team", "step"] and len(lines) == 2
    loss = rows(tmp_path / "1", 1)[-1]["mlm_loss"]
    assert re.fullmatch(rf" +1 +48 +48 +\d+ +{loss:.3f} .* ago, when it finished", lines[1])


@pytest.mark.slow
def test_teams_come_and_go_and_old_rounds_are_removed(team, tmp_path, s3):
    place = s3.url()
    options = ENDLESS | {"exchange_dir": place, "diloco_checkpoint_rounds": 2, "diloco_deadline": 2}
    options |= {"num_steps_per_checkpoint": 10}
    first = team(0, online_distillation="overlap", num_teams=6, max_peer_gap=9, **options)
    until(lambda: len(records(place)) > 7)
    options |= {"diloco_bits": 1, "diloco_density": 0.25, "online_distillation": "overlap"}
    newcomer = team(5, seed=1, **options)
    await_round_of(place, {0, 5})
    until(lambda: any((tmp_path / "5").glob("snapshots/*/snapshot.json")))
    newcomer.signal(0, signal.SIGKILL)
    newcomer.is_killed()
    for _ in range(6):
        await_round_of(place, {0})
    returned = team(5, seed=1, **options)
    await_round_of(place, {0, 5})
    outputs = stop(first, returned)

    assert "joined after round" in newcomer.output and "joined after round" in outputs[1]
    assert "resuming from" in outputs[1]
    assert rows(tmp_path / "5", 5)[0]["step"] > 6 * 6
    assert any(row.get("peers_in_use") for row in rows(tmp_path / "0"))
    assert_one_history(tmp_path, (0, 5))
    bucket = Store(location(place))
    assert len(bucket.list("weights")) <= 3 and len(records(place)) > 14
    assert sum(bool(bucket.list(f"updates/{name}")) for name in bucket.list("updates")) <= 7


@pytest.mark.slow
def test_training_goes_on_through_an_outage(team, tmp_path, s3, monkeypatch):
    def steps(index):
        return (tmp_path / str(index) / f"metrics.{index}.jsonl").read_text().count("\n")

    with S3Server() as server:
        for name, value in (server.environment | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        place = server.url()
        jobs = [team(index, pause=0.1, exchange_dir=place, **ENDLESS) for index in (0, 1)]
        await_round_of(place, {0, 1})
        server.stop()
        before = steps(0), steps(1)
        until(lambda: all("cannot average through" in job.output for job in jobs))
        until(lambda: all(steps(index) > before[index] + 5 * 6 for index in (0, 1)))
        server.start()
        for _ in range(3):
            await_round_of(place, {0, 1})
        stop(*jobs)
        assert max(each["steps"] for record in records(place) for each in record["members"]) > 24
    assert_one_history(tmp_path, (0, 1))
    assert server.secret not in jobs[0].output


def send_nonsense(rank):
    def patched(change, after, *rest, inner=Update.encode):
        return inner(torch.full_like(change, torch.nan), after, *rest)

    Update.encode = patched
    faults.slow_steps([0.02], rank)


def test_a_broken_team_is_left_out_with_one_notice(team, tmp_path):
    options = ENDLESS | {"diloco_bits": None}
    jobs = team(0, **options), team(1, hook=send_nonsense, **options)

    def refusals():
        members = (each for record in records(tmp_path / "exchange") for each in record["members"])
        return sum(each["fault"] == "non-finite" for each in members)

    until(lambda: refusals() > 3)
    assert stop(*jobs)[0].count("team 1 sent an update that is not finite") == 1
    assert all(1 not in counted(record) for record in records(tmp_path / "exchange"))
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "0").values())


def test_one_team_resumes_moves_and_goes_into_phase_two(team, tmp_path, assets):
    team(0, max_steps=20, steps_this_run=10, pause=0).succeeds()
    team(1, max_steps=20, steps_this_run=13, pause=0).succeeds()
    moved = {"exchange_dir": tmp_path / "moved", "pause": 0}
    for index in (0, 1):
        team(index, max_steps=20, **moved).succeeds()
    assert_identical(weights(tmp_path / "0"), weights(tmp_path / "1"))
    team(0, phase2=True, input_file=assets / "phase2", **moved).succeeds()
    assert records(tmp_path / "moved")[-1]["step"] == snapshot(tmp_path / "0").position.step == 26


def test_a_job_never_takes_the_weights_of_another_run(team, tmp_path, assets):
    team(0, steps_this_run=4, pause=0).succeeds()
    other = {"exchange_dir": tmp_path / "other", "pause": 0}
    team(1, seed=1, **other).succeeds()
    team(0, **other).is_refused("holds another run", "use a new --exchange_dir")
    deep = team(2, 2, config_file=assets / "deep.json", **other)
    deep.is_refused("another model or vocabulary")
    (tmp_path / "other" / "rounds" / "00000000.json").write_text("[]")
    team(3, **other).is_refused("cannot get the shared weights", "00000000.json cannot be used")


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "an earlier release's"])
@pytest.mark.slow
def test_a_new_run_is_kept_out_of_an_old_exchange(team, train, tmp_path, recorded):
    ours, other = tmp_path / "model", tmp_path / "another"
    for seed, model in enumerate((ours, other)):
        train(output_dir=model, seed=seed, max_steps=1).succeeds()
    options = {"init_checkpoint": ours, "max_steps": 20, "pause": 0, "diloco_deadline": 1}
    team(0, steps_this_run=8, **options).succeeds()
    for record in () if recorded else list(tmp_path.rglob("*start.json")):
        record.unlink()
    shutil.copytree(ours, copy := tmp_path / "copy")
    shutil.rmtree(ours)
    shutil.copytree(other, ours)
    for index in (0, 1):
        new = team(index, output_dir=tmp_path / f"new{index}", **options)
        new.is_refused("holds another run", "began from other weights")

    # The same weights under another name are the same run, whether or not its disk was lost.
    joined = options | {"init_checkpoint": copy, "steps_this_run": 12}
    team(0, output_dir=tmp_path / "back", **joined).succeeds()
    team(1, seed=5, **joined).succeeds()
    shutil.rmtree(ours)
    copy.rename(ours)
    assert "resuming from" in team(0, **options).succeeds().output


@pytest.mark.slow
def test_a_team_that_begins_again_with_other_settings_is_refused(team, tmp_path, s3):
    options = {"exchange_dir": s3.url(), "pause": 0}
    team(0, output_dir=(url := s3.url()), steps_this_run=2, **options).succeeds()
    team(0, learning_rate=0.5, **options).is_refused("its team 0 began with other settings")
    # A run carries its record along when it moves.
    moved = options | {"exchange_dir": tmp_path / "moved"}
    team(0, output_dir=url, **moved).succeeds()
    team(0, seed=1, **moved).is_refused("its team 0 began with other settings")


def test_old_rounds_go_and_the_users_files_among_them_stay(tmp_path):
    ledger = Ledger(store := Store(tmp_path), 1)
    mine = ["updates/00000001/notes.txt", "updates/1/patch.diff", "weights/best.safetensors"]
    for name in (*mine, *(f"weights/0000000{n}.run.safetensors" for n in (2, 4, 6))):
        store.write(name, b"")
    for number in (1, 2):
        ledger.announce(number, 0)
    ledger.remove_old("run")
    assert all(map(store.exists, mine)) and ledger.checkpoints("run") == [6, 4]
    assert not ledger.attendance(1)[0] and not store.exists("updates/00000002")


def ignore_conditions(rank):
    Store.create = lambda self, name, content: self.write(name, content) or True


def test_a_store_that_cannot_serve_is_refused_at_the_start(team, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    job = team(0, 2, exchange_dir=s3.url("run")).is_refused("--exchange_dir s3://bucket/run")
    assert "mistyped" not in job.output


def test_the_refusal_of_a_store_without_conditional_writes_leaves_the_users_files(team, place):
    store, mine = Store(location(str(place))), ("weights/best.pt", "rounds/notes.txt")
    for name in mine:
        store.write(name, b"mine")
    team(0, hook=ignore_conditions, exchange_dir=place).is_refused("without conditional writes")
    assert [*store.list("weights"), *store.list("rounds")] == ["best.pt", "notes.txt"]


@pytest.mark.slow
def test_of_many_that_create_a_file_at_once_one_succeeds(place):
    bucket = Store(location(str(place)))
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: bucket.create("a/b", bytes([n]) * 9999), range(8)))
    assert sum(won) == 1 and bucket.read("a/b", 20) == bytes([won.index(True)]) * 20
    assert list(bucket.list("a")) == ["b"]


def test_a_twin_is_found_in_a_store_without_locks(team, s3):
    place = s3.url()
    first = team(0, exchange_dir=place, **ENDLESS)
    bucket = Store(location(place))
    until(lambda: bucket.exists("teams/0.json"))
    bucket.write("teams/0.json", json.dumps({"format": 1, "job": "another"}).encode())
    assert "another job is team 0" in stop(first)[0]
