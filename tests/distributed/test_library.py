"""The public API, in a user's own loop."""

import copy

import pytest
import reference
import torch
import torch.distributed as dist
from harness import assert_identical, on_ranks
from samples import network
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import codistill


def groups(rank):
    teams = codistill.split(2)
    members = map(dist.get_process_group_ranks, (teams.dp_group, teams.peer_group))
    with pytest.raises(ValueError, match=r"4 rank.* do not divide into 3 teams; start 3 or 6"):
        codistill.split(3)
    with pytest.raises(ValueError, match=r"process_group=teams\.dp_group"):
        codistill.Codistiller(DDP(nn.Linear(2, 2)), teams)
    return teams.team, teams.team_rank, *members


def test_teams_are_consecutive_ranks():
    assert on_ranks(4, groups) == [
        (0, 0, [0, 1], [0, 2]),
        (0, 1, [0, 1], [1, 3]),
        (1, 0, [2, 3], [0, 2]),
        (1, 1, [2, 3], [1, 3]),
    ]


def flat_calls(rank):
    teams = codistill.split(2)
    grid = torch.arange(6.0).view(2, 3)
    summed = [(grid * rank).T, torch.tensor(rank), torch.zeros(0), nn.Parameter(grid + rank)]
    codistill.flat_dist_call(summed, dist.all_reduce, group=teams.dp_group, async_op=True)
    sent = torch.full((2,), rank, dtype=torch.bfloat16)
    codistill.flat_dist_call([sent], dist.broadcast, (teams.leader, teams.dp_group))
    return [tensor.tolist() for tensor in (*summed, sent)]


def test_flat_dist_call_sums_in_a_subgroup_and_divides_by_nothing():
    expected = [[[0, 15], [5, 20], [10, 25]], 5, [], [[5, 7, 9], [11, 13, 15]], [2, 2]]
    assert on_ranks(4, flat_calls)[2:] == [expected, expected]


def own_loop(rank):
    model, inputs = network(rank), torch.arange(20.0).view(5, 4).sin() + rank
    co = codistill.Codistiller(model, codistill.split(2), burnin_steps=2, every=3, weight=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    history = []
    for _ in range(7):
        before = copy.deepcopy(model)
        logits = model(inputs)
        loss = co.loss(logits, inputs)
        history.append((before, inputs, logits.detach(), loss.detach()))
        optimizer.zero_grad()
        (logits.square().mean() + loss).backward()
        optimizer.step()
        co.step()
    revived = codistill.Codistiller(model, codistill.split(2), burnin_steps=2, every=3, weight=2)
    revived.load_state_dict(co.state_dict())
    logits = model(inputs)
    assert_identical(revived.loss(logits, inputs), co.loss(logits, inputs))
    assert revived.bytes_sent == 0
    return history, co.bytes_sent


def test_peers_are_as_stale_as_the_schedule_says_and_bring_their_buffers():
    (ours, sent), (theirs, _) = on_ranks(2, own_loop)
    assert [float(loss) for *_, loss in ours[:2]] == [0, 0]
    for step, swap in {2: 2, 3: 2, 4: 2, 5: 5, 6: 5}.items():
        _, inputs, logits, loss = ours[step]
        peer = theirs[swap][0].eval()
        torch.testing.assert_close(loss, 2 * reference.divergence(logits, [peer(inputs)], 1, False))
    assert sent == 2 * sum(tensor.nbytes for tensor in peer.state_dict().values())


class TwoHeads(nn.Linear):
    def forward(self, x, gain):
        y = super().forward(x) * gain
        return {"loss": y.sum(), "tokens": y, "whole": y.mean(1)}


def named_outputs(rank, mode):
    models = []
    for seed in (rank, 1 - rank):
        torch.manual_seed(seed)
        models.append(TwoHeads(4, 3))
    inputs = {"x": torch.arange(24.0).view(2, 3, 4).cos(), "gain": 2}
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    co = codistill.Codistiller(models[0], codistill.split(2), mode=mode, loss="cross_entropy")
    own, peer = (model(**inputs) for model in models)
    loss = co.loss(own, inputs, mask=mask)
    loss.backward()
    expected = reference.divergence(own["tokens"][mask], [peer["tokens"][mask]])
    return loss.item(), (expected + reference.divergence(own["whole"], [peer["whole"]])).item()


@pytest.mark.parametrize("mode", ["original", "logit"])
def test_named_outputs_and_a_mask(mode):
    for loss, expected in on_ranks(2, named_outputs, mode):
        assert loss == pytest.approx(expected, rel=1e-5)


def different_batches(rank, rows):
    model, inputs = nn.Linear(4, 3), torch.ones(rows[rank], 4) * rank
    co = codistill.Codistiller(model, codistill.split(2), mode="logit")
    with pytest.raises(ValueError) as refusal:
        co.loss(model(inputs), inputs)
    return str(refusal.value)


@pytest.mark.parametrize("rows", [(2, 2), (2, 3)])
def test_logit_mode_notices_different_batches(rows):
    assert all("needs the same batch" in text for text in on_ranks(2, different_batches, rows))


def wrapped_later(rank):
    """As transformers' Trainer and Lightning do, with a module of their own around the model."""
    teams, model = codistill.split(2), nn.Linear(2, 2)
    co, outer = codistill.Codistiller(model, teams), codistill.DiLoCo(model, teams)
    wrapper, inputs = DDP(nn.Sequential(model)), torch.ones(1, 2)
    for call in (lambda: co.loss(wrapper(inputs), inputs), co.step, outer.step):
        with pytest.raises(ValueError, match=r"spans several teams.*Trainer"):
            call()


def test_a_frameworks_ddp_over_both_teams_is_refused():
    on_ranks(2, wrapped_later)


def test_a_shared_folder_is_not_a_url():
    with pytest.raises(ValueError, match="unknown scheme"):
        codistill.SharedFolder("s4://bucket", 0, 2)
