"""Muon, WSD, the moving average and compressed averaging, on real ranks."""

import copy
import json
import time

import pytest
import torch
from harness import assert_identical, assert_same_run, on_ranks, rows, snapshot, weights
from modes import FSDP, OVERLAP, SWAP, TP, assert_same_to_rounding
from torch import nn

import codistill
from codistill.checkpoint.search import candidates
from codistill.comm.compression import Compressor
from codistill.optim import muon

MUON = {"optimizer": "muon", "learning_rate": 0.003}
EMA = {"ema_decay": 0.7}
WSD = {"lr_schedule": "wsd", "warmup_steps": 1, "cooldown_steps": 2}
STREAM = {"diloco_steps": 2, "diloco_bits": 2, "diloco_density": 0.25, "diloco_fragments": 2}
SLICED = STREAM | {"num_teams": 3, "diloco_reduce_scatter": True}


def print_matrices(rank):
    def counted(stack, usual=muon.orthogonalise):
        print("matrices:", len(stack), flush=True)
        return usual(stack)

    muon.orthogonalise = counted


def matrices(output):
    return sum(int(line.split()[1]) for line in output.splitlines() if line.startswith("matrices:"))


@pytest.mark.slow
def test_ranks_share_muons_work_in_any_layout(train, assets, run, tmp_path):
    options = MUON | EMA | {"config_file": assets / "exact.json", "hook": print_matrices}
    (alone,) = map(matrices, train(**options).succeeds().outputs)
    for name, ranks, layout in (("ddp", 2, {}), ("fsdp", 3, FSDP), ("both", 2, TP | FSDP)):
        job = train(ranks, **options, **layout, output_dir=tmp_path / name).succeeds()
        assert_same_to_rounding(tmp_path / name, run)
        shares = list(map(matrices, job.outputs))
        assert sum(shares) == alone and max(shares) < 1.3 * alone / ranks


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, MUON | EMA | WSD | {"precision": "fp16", "init_loss_scale": 2**18}),
        (3, MUON | STREAM | {"num_teams": 3, "diloco_delay": 2}),
        (4, MUON | EMA | STREAM | OVERLAP | FSDP),
        # The snapshot has one fragment on its first hop, and the other on its second.
        (6, MUON | SLICED | FSDP | {"diloco_delay": 2}),
    ],
)
@pytest.mark.first_case
def test_resume_is_exact(train, run, tmp_path, ranks, options):
    train(ranks, **options, output_dir=tmp_path / "whole").succeeds()
    train(ranks, **options, steps_this_run=3).succeeds()
    in_flight = [key for key in snapshot(run).read(0, "state") if key.startswith("diloco.outgoing")]
    assert bool(in_flight) == (ranks > 1)
    train(ranks, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")


def test_the_average_is_what_is_evaluated_saved_and_sent(train, assets, run, tmp_path, printed):
    plain, options = tmp_path / "plain", SWAP | {"burnin_steps": 6, "eval_steps": 2}
    every = {"num_steps_per_checkpoint": 1, "keep_n_most_recent_checkpoints": 9}
    train(2, **options, **every, output_dir=plain).succeeds()
    train(2, **options, **EMA).succeeds()
    shares = torch.tensor([0.7 ** (6 - step) for step in range(1, 7)])
    history, state = [weights(plain, step=n) for n in range(1, 7)], snapshot(run).read(0, "state")
    at_the_peer = snapshot(run).read(1, "state")
    for name, average in weights(run).items():
        expected = sum(share * each[name] for share, each in zip(shares, history, strict=True))
        torch.testing.assert_close(average, expected / shares.sum())
        assert_identical(state[f"ema.live.{name}"], history[-1][name])
        assert_identical(at_the_peer[f"codistiller.peer.0.{name}"], average)
    results = json.loads(printed("evaluate", run, "--team=0", "--input_file", assets / "phase1"))
    last = rows(run, key="eval_mlm_loss")[-1]
    assert last["eval_mlm_loss"] == pytest.approx(results["eval_mlm_loss"], rel=1e-5)


def test_a_run_may_drop_its_average_or_take_up_muon(train, run, tmp_path):
    train(output_dir=tmp_path / "plain").succeeds()
    train(**EMA, steps_this_run=3).succeeds()
    train(ema_decay=0).is_refused("--ema_decay was 0.7")
    train(ema_decay=0, allow_changes="ema_decay").succeeds()
    assert_identical(weights(run), weights(tmp_path / "plain"))
    train(**MUON, max_steps=8, allow_changes="all").succeeds()
    assert snapshot(run).read(0, "state")["optimizer.step"] == 2


def test_a_wsd_run_can_be_extended_or_cooled_down_early(train, run, tmp_path):
    options = WSD | {"num_steps_per_checkpoint": 3, "keep_n_most_recent_checkpoints": 1}
    for steps in (5, 9):
        train(**options, max_steps=steps, output_dir=tmp_path / str(steps)).succeeds()
    train(**options, steps_this_run=3).succeeds()
    early = {"resume_from": run, "max_steps": 5, "output_dir": tmp_path / "early"}
    train(**options, **early).succeeds()
    assert_identical(weights(tmp_path / "early"), weights(tmp_path / "5"))

    train(**options).succeeds()
    assert [path.name[-1] for path in candidates(run)] == ["6", "4"]
    train(**options, max_steps=9).is_refused("has begun to cool down", "--resume_step 4")
    train(**options, max_steps=9, resume_step=4).succeeds()
    assert_same_run(run, tmp_path / "9")


SHAPES = (64, 64), (2048,)  # The second has fewer chunks than there are teams.


def change(team, step, like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(100 * step + team))


def streams(rank, settings):
    """Each team's weights wander at random. Returns them, the anchors and the bytes sent."""
    torch.manual_seed(rank)
    model = nn.ParameterList([torch.randn(shape) for shape in SHAPES])
    outer = codistill.StreamingDiLoCo(model, codistill.split(3), every=4, fragments=2, **settings)
    before = outer.bytes_sent
    for step in range(1, 13):
        for weight in model:
            weight.data += change(rank, step, weight)
        outer.step()
    anchors = [outer.state_dict()[f"anchor.{n}"] for n in range(2)]
    return [weight.data for weight in model], anchors, outer.bytes_sent - before


@pytest.mark.parametrize(
    ("bits", "density", "delay", "sliced"),
    [(2, 1.0, 0, False), (1, 0.1, 4, False), (2, 1.0, 3, True), (1, 0.1, 0, True)],
)
def test_streaming_follows_the_equations(bits, density, delay, sliced):
    settings = {"bits": bits, "density": density, "delay": delay, "lr": 0.8, "momentum": 0.5}
    settings["reduce_scatter"] = sliced
    results, compressor = on_ranks(3, streams, settings), Compressor(bits, density)

    def rounded(values):
        payload = compressor.encode(values.flatten().clone())
        return compressor.decode(payload, values.numel()).view_as(values)

    torch.manual_seed(0)
    for number, anchor in enumerate([torch.randn(shape) for shape in SHAPES]):
        teams, landings = [anchor.clone() for _ in range(3)], {}
        outer = torch.optim.SGD([anchor], lr=0.8, momentum=0.5, nesterov=True)
        left_out = torch.zeros_like(anchor)

        def land(sent, anchor=anchor, teams=teams, outer=outer, left_out=left_out):
            before, anchor.grad = anchor.clone(), torch.zeros_like(anchor)
            for own in sent:  # Other rounding would send a few values to another level.
                anchor.grad.add_(own, alpha=1 / 3)
            if sliced:
                anchor.grad = rounded(left_out.add_(anchor.grad))
                left_out -= anchor.grad
            outer.step()
            for weight, own in zip(teams, sent, strict=True):
                weight += own + anchor - before

        for step in range(1, 13):
            for team, weight in enumerate(teams):
                weight += change(team, step, weight)
            if step in landings:
                land(landings.pop(step))
            if step % 4 == 2 * number:
                landings[step + delay] = [rounded(anchor - weight) for weight in teams]
            if step in landings:
                land(landings.pop(step))
        for expected, (ours, anchors, _) in zip(teams, results, strict=True):
            torch.testing.assert_close(ours[number], expected, atol=1e-4, rtol=0)
            assert_identical(anchors[number], results[0][1][number])
    # Each fragment leaves three times. With a delay of 3, the first's last mean has not left.
    first, second = compressor.size(4096), compressor.size(2048)
    hops = (3, 3 - (delay == 3)), (3, 3)
    expected = sum(2 * sum(n) * size for n, size in zip(hops, (first, second), strict=True))
    assert sum(sent for _, _, sent in results) == (expected if sliced else 18 * (first + second))


def runs_ahead(rank, folder):
    model = nn.Linear(40, 40)
    outer = codistill.StreamingDiLoCo(model, codistill.split(2), every=5, delay=4)
    start = copy.deepcopy(model.state_dict())
    while rank == 1 and not (folder / "ahead").exists():
        time.sleep(0.01)
    for step in range(1, 10):
        model.weight.data += torch.nan if rank else 1.0
        outer.step()
        if step == 8:
            (folder / "ahead").touch()
    return (model.weight.data - start["weight"]).mean().item()


def test_no_team_waits_until_a_fragment_is_due_and_a_diverged_one_adds_nothing(tmp_path):
    shared = 2**0.5 * 5 / 2  # One outer step along half of team 0's change.
    assert on_ranks(2, runs_ahead, tmp_path) == pytest.approx([shared + 4, shared], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--diloco_bits=2"], "--diloco_bits applies only with --diloco_steps"),
        (["--diloco_steps=4", "--diloco_bits=3"], "must be 1, 2 or 4"),
        (["--diloco_steps=4", "--diloco_density=0.5"], "applies only with --diloco_bits"),
        (["--diloco_steps=4", "--diloco_bits=2", "--diloco_delay=5"], "at most --diloco_steps 4"),
    ],
)
def test_refusals(refused, options, phrase):
    assert phrase in refused("train", "--input_file=x", "--output_dir=y", *options)
