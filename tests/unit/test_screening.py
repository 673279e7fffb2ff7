"""What is made of the files that other jobs leave in a bucket."""

import json

import numpy as np
import pytest
import torch

from codistill.comm.compression import Compressor
from codistill.comm.messages import UnusableError, from_json, pack, to_json
from codistill.storage.store import Store
from codistill.sync.ledger import Ledger, Member, Record, Shared, Update, Work
from codistill.sync.screening import screen

COUNT = 20_000
RECORD = Record("run", "", "model", "start", 3, 30, [Member(0, 1, 2, 3, 1.0)], 1.0, 0.5)


def normal(seed):
    return torch.randn(COUNT, generator=torch.Generator().manual_seed(seed))


SHARED = Shared(RECORD, normal(100), normal(101))


def sound(seed, steps=10):
    return (normal(seed) + 0.2 * SHARED.velocity) * (steps / 10) ** 0.5


def update(team, change, steps=10, compressor=None):
    return Update.encode(change, RECORD, team, Work(40, steps, 100 * steps), compressor)


def screened(*changes, typical=0.0):
    updates = {team: update(team, change) for team, change in enumerate(changes)}
    shared = SHARED._replace(record=RECORD._replace(typical_norm=typical))
    return screen(updates, shared)


def test_teams_count_by_their_tokens_however_slow():
    steps = 100, 50, 1
    members, _ = screen({n: update(n, sound(n, s), s) for n, s in enumerate(steps)}, SHARED)
    assert [member.share for member in members] == pytest.approx([s / 151 for s in steps])


@pytest.mark.parametrize("others", [1, 3])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (sound(9).index_fill(0, torch.tensor([5]), torch.nan), "non-finite"),
        (sound(9) * 1e30, "non-finite"),
        (sound(9) * 100, "outsized"),
        (normal(9), "noise"),
        (normal(9) * 100, "noise"),
    ],
)
def test_a_faulty_update_changes_nothing(change, fault, others):
    (*members, last), typical = screened(*map(sound, range(others)), change)
    assert (last.fault, last.share) == (fault, 0)
    assert (members, typical) == screened(*map(sound, range(others)))


def test_a_large_update_is_clipped_and_so_is_a_lone_huge_one():
    members, typical = screened(sound(0), sound(0) * 8)
    assert [(m.fault, m.share) for m in members] == [("", 0.5), ("clipped", 0.25)]
    (member,), grown = screened(sound(0) * 100, typical=typical)
    assert (member.share, grown) == pytest.approx((0.04, 4 * typical))


def test_teams_that_agree_on_a_new_direction_are_not_noise():
    members, _ = screened(normal(0) + normal(1), normal(0) + normal(2))
    assert [member.share for member in members] == [0.5, 0.5]


def test_no_bytes_make_a_decoder_fail_in_another_way():
    rng, good = np.random.default_rng(0), update(0, sound(0), compressor=Compressor(2, 0.1))
    cases = [good._replace(payload=good.payload[:-1])]
    cases += [good._replace(payload=np.full_like(good.payload, 255))]
    cases += [good._replace(payload=rng.permutation(good.payload)) for _ in range(5)]
    cases += [good._replace(about=good.about._replace(density=n)) for n in (0.0, 2.0, 1e-9)]
    for case in [*cases, None]:
        members, _ = screen({0: case, 1: update(1, sound(1))}, SHARED)
        assert members[0].fault and members[1].share == 1


@pytest.mark.parametrize(
    "change",
    [
        {"round": -1},
        {"round": True},
        {"step": 1 << 70},
        {"lr": float("nan")},
        {"lr": 10**400},
        {"run": 3},
        {"members": [[1]]},
        {"members": [Member(0)._asdict() | {"fault": "\x1b[2J"}]},
        {"format": 2},
    ],
)
def test_a_record_has_only_values_of_the_stated_kinds(change):
    assert from_json(Record, to_json(RECORD)) == RECORD
    with pytest.raises(UnusableError):
        from_json(Record, json.dumps(json.loads(to_json(RECORD)) | change).encode())


def test_no_more_is_read_than_the_model_could_need(tmp_path):
    ledger, huge = Ledger(Store(tmp_path), COUNT), update(0, torch.zeros(9 * COUNT))
    ledger.write_update(huge)
    (path,) = tmp_path.glob("updates/*/*")
    with path.open("ab") as file:
        file.truncate(1 << 40)
    with pytest.raises(UnusableError):
        ledger.update(RECORD, 0, huge.checksum)
    stray = update(1, sound(0))
    path.write_bytes(pack(stray.about, stray.payload))
    with pytest.raises(UnusableError, match="another run, round or team"):
        ledger.update(RECORD, 0, huge.checksum)


def test_status_shows_a_damaged_file_and_names_an_empty_place(tmp_path, printed, refused):
    assert "no team has reported" in refused("status", tmp_path)
    Store(tmp_path).write("teams/0.json", b"{")
    Store(tmp_path).write("teams/1.json", b'{"format": 1, "step": "\\u001b[2J", "time": 0}')
    _, damaged, odd = printed("status", tmp_path).splitlines()
    assert damaged.endswith("its file is damaged") and "\x1b" not in odd
