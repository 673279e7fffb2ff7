"""What crosses between teams, and when anyone waits for it."""

import copy

import pytest
import reference
import torch
import torch.distributed as dist
from harness import assert_identical, on_ranks, rows, until, weights
from hypothesis import given
from hypothesis import strategies as st
from modes import LOGIT, OVERLAP
from samples import network
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import codistill
from codistill.comm import codec
from codistill.comm.link import Link, Transfer
from codistill.losses import Divergence, LazyLogits, Term, head_loss
from codistill.sync import diloco


@given(rows=st.integers(1, 5), scale=st.sampled_from([0, 1e-20, 1, 1e20]))
def test_each_format_is_within_its_rounding_and_leaves_vectors_exact(rows, scale):
    torch.manual_seed(rows)
    model = nn.Sequential(nn.Conv1d(3, rows, 3), nn.BatchNorm1d(rows))
    model[0].weight.data *= scale
    model[1].num_batches_tracked += (1 << 40) + 1
    largest = model[0].weight.abs().amax((1, 2), keepdim=True)
    for name, width, error in [("fp32", 4, 0), ("bf16", 2, 2**-8), ("int8", 1, 1 / 253)]:
        payload, copied = codec.encode(model, name, torch.device("cpu")), copy.deepcopy(model)
        for tensor in copied.state_dict().values():
            tensor.fill_(7)
        codec.decode(payload, copied, name)
        assert len(payload) == rows * (9 * width + 5 * 4 + 4 * (name == "int8")) + 8
        assert ((copied[0].weight - model[0].weight).abs() <= error * largest).all()
        assert_identical(copied[1].state_dict(), model[1].state_dict())


def step(co, model, inputs):
    model(inputs).square().mean().add(loss := co.loss(model(inputs), inputs)).backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    model.zero_grad()
    co.step()
    return loss.item()


def one_team_far_ahead(rank, folder):
    """Team 1 does not even reach the end of burn-in until team 0's swap is about to land."""
    model, inputs = network(rank), torch.arange(20.0).view(5, 4).sin()
    settings = {"mode": "overlap", "burnin_steps": 1, "every": 5, "delay": 4}
    co = codistill.Codistiller(model, codistill.split(2), **settings)
    if rank == 1:
        until((folder / "ahead").exists)
    losses = [step(co, model, inputs) for _ in range(4)]
    assert "peer.outgoing.bf16.weights" in co.state_dict()
    (folder / "ahead").touch()
    return losses + [step(co, model, inputs) for _ in range(3)]  # It exits with one in flight.


def test_overlap_waits_for_nothing_until_the_swap_is_due(tmp_path):
    for losses in on_ranks(2, one_team_far_ahead, tmp_path):
        assert [loss > 0 for loss in losses] == [False] * 5 + [True] * 2


def peers_run_while_gradients_reduce(rank):
    teams, events = codistill.split(2), []
    model = DDP(network(teams.team), process_group=teams.dp_group)
    reduced = torch.futures.Future()

    def reduce_until_the_peer_has_run(group, bucket):
        events.append("reducing")
        mean = allreduce_hook(group, bucket)
        return reduced.then(lambda _: mean.wait())

    def forward(peer, inputs):
        events.append("peer")
        if "reducing" in events:
            reduced.set_result(None)
        return peer(inputs)

    model.register_comm_hook(teams.dp_group, reduce_until_the_peer_has_run)
    co = codistill.Codistiller(model, teams, forward=forward)
    plain = codistill.Codistiller(model, teams)
    first, second = torch.randn(2, 5, 4)
    with torch.autocast("cpu"):
        logits = model(first)
        plain.loss(logits, first)
        loss = co.loss(logits, first)
        co.prefetch(second, during=loss)
    loss.backward()
    co.step()
    with torch.autocast("cpu"), torch.no_grad():
        logits = model(second)
        assert_identical(co.loss(logits, second), plain.loss(logits, second))
    return events


def test_the_peers_next_forward_runs_before_the_gradients_are_waited_for():
    assert on_ranks(4, peers_run_while_gradients_reduce) == [["peer", "reducing", "peer"]] * 4


def compact_logits(rank, payload):
    torch.manual_seed(0)
    everyones = 3 * torch.randn(2, 2, 6, 30522)
    mask = torch.arange(12).view(2, 6) < 10
    co = codistill.Codistiller(nn.Identity(), codistill.split(2), mode="logit", payload=payload)
    loss = co.loss(everyones[rank], 0, mask=mask)
    own, peer = everyones[rank][mask], everyones[1 - rank][mask]
    if payload == "topk":
        torch.testing.assert_close(loss, reference.top_k_divergence(own, [peer], 1, 64))
    else:
        torch.testing.assert_close(loss, reference.divergence(own, [peer]), atol=0.5, rtol=0)
    sent = co.bytes_sent
    assert co.loss(everyones[rank], 0, mask=mask & False) == 0
    return sent


@pytest.mark.parametrize("payload", ["topk", "sampled"])
def test_compact_logits_are_a_hundredth_of_half_precision_ones(payload):
    assert all(0 < 100 * sent < 10 * 30522 * 2 for sent in on_ranks(2, compact_logits, payload))


def order_of_events(rank):
    events = []
    for owner, name in [(Link, "start"), (Transfer, "wait")]:

        def noted(*arguments, name=name, inner=getattr(owner, name), **keywords):  # noqa: B008
            events.append(name)
            return inner(*arguments, **keywords)

        setattr(owner, name, noted)
    co = codistill.Codistiller(nn.Identity(), codistill.split(2), mode="logit", payload="topk")
    logits = LazyLogits(torch.randn(256, 4), torch.randn(500, 4))
    head_loss(logits, [Term(co.targets(logits, 0)["logits"], Divergence())], 1)
    return " ".join(events)


def test_later_chunks_of_logits_travel_while_the_loss_works_on_earlier_ones():
    assert on_ranks(2, order_of_events) == ["start start start wait start wait wait wait"] * 2


@pytest.mark.slow
def test_bytes_cross_once_for_a_pair_of_teams_and_stay_flat_in_a_ring(train, tmp_path):
    def sent(ranks, **options):
        run = tmp_path / str(len(list(tmp_path.iterdir())))
        train(ranks, output_dir=run, max_steps=3, **options).succeeds()
        return rows(run, 1)[-1]["cross_team_bytes"]

    pair = sent(2, **OVERLAP)
    assert pair == sum(w.numel() * (4, 2)[w.ndim > 1] for w in weights(tmp_path / "0").values())
    assert sent(4, **OVERLAP) == sent(4, num_teams=4, topology="ring", **OVERLAP) == pair
    assert sent(4, num_teams=4, **OVERLAP) == 3 * pair
    top = LOGIT | {"logit_payload": "topk"}
    assert sent(4, tensor_parallel_size=2, **top) == sent(4, **top) < sent(4, **LOGIT) / 5


def diloco_alone(rank):
    teams = codistill.split(2)
    diloco.BUCKET_ELEMENTS = 8
    assert codistill.DiLoCo(network(0), teams).bytes_sent == 32  # Equal teams trade only a digest.
    models = [network(team).double() for team in range(2)]
    expected = reference.DiLoCo(models, 0.7, 0.9)
    model = network(teams.team)
    outer = codistill.DiLoCo(model, teams, every=2, lr=0.7, momentum=0.9)
    for n in range(1, 7):
        for team, each in [*enumerate(models), (teams.team, model)]:
            for weight in each.parameters():
                weight.data += 0.1 * (weight + team * n).sin()
        outer.step()
        if n % 2 == 0:
            expected.step()
        if n == 3:
            state = outer.state_dict()
            outer = codistill.DiLoCo(model, teams, every=2, lr=0.7, momentum=0.9, init_sync=False)
            outer.load_state_dict(state)
    torch.testing.assert_close(*([w.float() for w in m.parameters()] for m in (model, models[0])))

    model[0].weight.data += torch.nan if teams.team else 0
    outer.step(), outer.step()
    dist.barrier()
    return all(weight.isfinite().all() for weight in model.parameters())


def test_diloco_matches_nesterov_sgd_and_outlives_a_diverged_team():
    assert on_ranks(4, diloco_alone) == [True] * 4
