"""Teams in transformers' Trainer and in Lightning."""

import copy
import os
import re
import runpy
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from conftest import CONFIGS
from harness import ROOT, Ranks, assert_identical, on_ranks
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel as DDP

import codistill

STEPS, MICRO_BATCHES, RATE = 6, 2, 0.3
METHODS = {
    "swap": lambda *both: [codistill.Codistiller(*both, burnin_steps=1, every=2)],
    "overlap and averaging": lambda *both: [
        codistill.Codistiller(*both, burnin_steps=1, every=2, mode="overlap"),
        codistill.DiLoCo(*both, every=4),
    ],
}


def build_model(team):
    torch.manual_seed(team)
    sizes = CONFIGS["exact"] | {"vocab_size": 31, "num_hidden_layers": 1}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))


def dataset():
    """Every row has three labels, so a mean over labels is also a mean over micro-batches."""
    tokens = torch.randint(31, (48, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(8) % 3 > 0, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True)]


def share_of_the_steps_loss(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *rest):
        self.batches.append(copy.deepcopy(inputs))
        return super().training_step(model, inputs, *rest)


def build_trainer(teams, methods, folder, **changes):
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "optim": "sgd",  # Adam would hide a loss of the wrong scale.
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    trainer = Recording(build_model(teams.team), args, train_dataset=dataset())
    trainer.batches = []
    if methods is METHODS["swap"]:  # The Trainer does not divide such a loss by the micro-batches.
        trainer.compute_loss_func = share_of_the_steps_loss
    codistill.attach(trainer, teams, *methods(trainer.model, teams))
    return trainer


def plain_loop(teams, methods, batches):
    model = DDP(build_model(teams.team), process_group=teams.dp_group)
    co, *others = methods(model, teams)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for number, batch in enumerate(batches, 1):
        outputs = model(**batch)
        loss = outputs.loss + co.loss(outputs, batch, mask=batch["labels"] >= 0)
        (loss / MICRO_BATCHES).backward()
        if number % MICRO_BATCHES == 0:
            optimizer.step()
            optimizer.zero_grad()
            for method in (co, *others):
                method.step()
    return model.module.state_dict()


class FirstTeamStops(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        control.should_training_stop = args.output_dir.endswith("team.0")


def refusal(function, *arguments, **keywords):
    with pytest.raises(ValueError) as error:
        function(*arguments, **keywords)
    return str(error.value)


def with_trainers(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)
    teams, found = codistill.split(2), {}
    for name, methods in METHODS.items():
        trainer = build_trainer(teams, methods, folder / name)
        trainer.train()
        trainer.save_model(folder / name / "final")
        found[name] = own = {"weights": trainer.model.state_dict(), "batches": trainer.batches}
        own["plain"] = plain_loop(teams, methods, trainer.batches)
        own["eval_loss"] = trainer.evaluate(dataset())["eval_loss"]
        if teams.team == 1 and teams.team_rank == 0:  # As if it had died while saving step 4.
            for step in (5, 6):
                shutil.rmtree(folder / name / "team.1" / f"checkpoint-{step}")
            (folder / name / "team.1" / "checkpoint-4" / "trainer_state.json").unlink()
        dist.barrier(teams.team_group)
        trainer = build_trainer(teams, methods, folder / name, save_strategy="no")
        trainer.train(resume_from_checkpoint=True)
        own["resumed"], own["resumed batches"] = trainer.model.state_dict(), len(trainer.batches)

    swap, both = METHODS.values()
    trainer = build_trainer(teams, swap, folder / "swap", save_strategy="no")
    trainer.train(resume_from_checkpoint=str(folder / "swap" / "team.0" / "checkpoint-2"))
    found["from a path"] = trainer.model.state_dict()

    trainer = build_trainer(teams, swap, folder / "early", save_strategy="no")
    trainer.args.eval_strategy, trainer.args.eval_steps, trainer.eval_dataset = (
        "steps",
        2,
        dataset(),
    )
    trainer.callback_handler.callbacks.insert(0, FirstTeamStops())
    found["stopped at"] = trainer.train().global_step

    def logits(*given):
        return [codistill.Codistiller(*given, mode="logit")]

    found["refusals"] = [
        refusal(codistill.split, 2),
        refusal(codistill.attach, trainer, teams),
        refusal(build_trainer, teams, logits, folder / "empty"),
        refusal(build_trainer(teams, swap, folder / "empty").train, True),
        refusal(build_trainer(teams, both, folder / "swap").train, True),
    ]
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, and what each rank of two teams of two found."""
    folder = tmp_path_factory.mktemp("trainer")
    return folder, on_ranks(4, with_trainers, folder)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_teams_differ_and_equal_the_plain_loops(trained, name):
    ranks = [found[name] for found in trained[1]]
    for own in ranks:
        torch.testing.assert_close(own["weights"], own["plain"])
    assert_identical(ranks[0]["weights"], ranks[1]["weights"])
    assert_identical(ranks[2]["weights"], ranks[3]["weights"])
    gaps = [(w - ranks[2]["weights"][key]).abs().max() for key, w in ranks[0]["weights"].items()]
    assert max(gaps) > 0.01


@pytest.mark.slow
def test_each_team_reads_every_row_in_its_own_order(trained):
    def read(ranks):
        batches = [batch for found in ranks for batch in found["swap"]["batches"]]
        return [row for batch in batches for row in batch["input_ids"].tolist()]

    first, second = read(trained[1][:2]), read(trained[1][2:])
    assert first != second
    assert sorted(first) == sorted(second) == sorted(row["input_ids"].tolist() for row in dataset())


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_each_team_evaluates_saves_and_resumes_its_own_model(trained, name):
    folder, ranks = trained
    for rank, own in enumerate(found[name] for found in ranks):
        model = transformers.AutoModelForMaskedLM.from_pretrained(
            folder / name / "final" / f"team.{rank // 2}"
        )
        assert_identical(model.state_dict(), own["weights"])
        loss = model(**torch.utils.data.default_collate(dataset())).loss.item()
        assert own["eval_loss"] == pytest.approx(loss, rel=1e-5)
        assert own["resumed batches"] == (STEPS - 3) * MICRO_BATCHES
        assert_identical(own["resumed"], own["weights"])


@pytest.mark.slow
def test_one_teams_checkpoint_names_every_teams(trained):
    for found in trained[1]:
        assert_identical(found["from a path"], found["swap"]["weights"])


@pytest.mark.slow
def test_teams_stop_early_together(trained):
    assert [found["stopped at"] for found in trained[1]] == [2] * 4


@pytest.mark.slow
def test_what_cannot_work_is_refused_on_every_rank(trained):
    phrases = (
        "before attach",
        "already changed",
        'mode="logit"',
        "no checkpoint that",
        "without this DiLoCo",
    )
    for found in trained[1]:
        for message, phrase in zip(found["refusals"], phrases, strict=True):
            assert phrase in message


def example(rank, name, *arguments):
    """With the variables that torchrun sets."""
    size = os.environ["WORLD_SIZE"]
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    sys.argv = list(map(str, (ROOT / "examples" / name, *arguments)))
    runpy.run_path(sys.argv[0], run_name="__main__")


def test_three_lines_in_a_trainers_script(assets, tmp_path):
    name, tokenizer = "transformers_trainer.py", f"--tokenizer={assets / 'phase1'}"
    assert (ROOT / "examples" / name).read_text().count("  # +\n") == 3
    Ranks(2, example, name, assets / "text.txt", tmp_path, tokenizer, "--steps=11").succeeds()
    key = "bert.embeddings.word_embeddings.weight"
    own = [load_file(tmp_path / f"team.{team}" / "model.safetensors")[key] for team in (0, 1)]
    state = load_file(tmp_path / "team.0" / "checkpoint-11" / "codistill.safetensors")
    peer = state[f"0.Codistiller.peer.1.{key}"]
    assert (peer - own[1]).norm() < 0.1 * (peer - own[0]).norm()


def test_the_lightning_example(tmp_path):
    job = Ranks(2, example, "lightning_module.py", tmp_path, "--steps=60").succeeds()
    found = re.findall(r"accuracy (\d+)%, ([\d,]+) bytes", job.output)
    assert [(int(share) > 80, sent) for share, sent in found] == [(True, "3,504")] * 2
    first, second = (torch.load(tmp_path / f"team.{team}.pt")["0.weight"] for team in (0, 1))
    assert (first - second).abs().max() > 0.1
