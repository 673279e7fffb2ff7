"""Older trainers' command lines keep their batch, optimizer, rates and phases."""

import json
import shutil

import pytest
from harness import Ranks, flat, rows, snapshot

from codistill.cli import main
from codistill.cli.train import parse_train_config
from codistill.config import TrainConfig
from codistill.options.fields import build
from codistill.training.builders import build_schedule

PFNET = "--input_file=a.zip --output_dir=b --config_file=c.json --bert_model=bert-base-uncased"
NVIDIA = "--input_dir=a --output_dir=b --config_file=c.json --bert_model=bert-large-uncased"
MLPERF = "--input_dir=a --output_dir=b --bert_config_path=c.json"
EVERY_FLAG = {
    PFNET: """
        --max_seq_length 128 --max_predictions_per_seq 20 --local_rank -1 --seed 7 --log_freq 2.0
        --checkpoint_activations --num_steps_per_checkpoint 200 --online_distillation overlap
        --burnin_steps 10 --distillation_steps 5 --distillation_weight 0.5 --optimizer adam
        --distillation_loss cross_entropy --resume_from_checkpoint --resume_step -1 --phase2
        --phase1_end_step 40 --max_steps 100.0 --learning_rate 1e-4 --warmup_proportion 0.1""",
    NVIDIA: """
        --do_train --fp16 --amp --loss_scale 0.0 --init_loss_scale 1048576 --skip_checkpoint
        --use_env --allreduce_post_accumulation --allreduce_post_accumulation_fp16
        --json-summary x.json --disable_progress_bar --num_train_epochs 3.0 --steps_this_run -1
        --resume_phase2 --num_workers 4 --profile-start 0 --cuda_graphs --disable_jit_fusions
        --no_dense_sequence_output --disable_weight_tying --init_checkpoint x.pt --local-rank=0""",
    MLPERF: """
        --weight_decay_rate 0.01 --opt_lamb_beta_1 0.88 --opt_lamb_beta_2=0.97 --warmup_steps 0.0
        --start_warmup_step -76 --eval_dir e --eval_iter_start_samples 150000 --cache_eval_data
        --eval_iter_samples 150000 --num_eval_examples 10000 --eval_batch_size 16 --log_freq 0
        --train_mlm_accuracy_window_size 0 --target_mlm_accuracy 0.72 --init_tf_checkpoint m.ckpt
        --max_samples_termination 4500000 --num_samples_per_checkpoint 500000 --packed_samples
        --min_samples_to_start_checkpoints 3000000 --keep_n_most_recent_checkpoints 20
        --num_epochs_to_generate_seeds_for 2 --max_pack_factor 3 --average_packing_rate 2
        --pad --unpad --pad_fmha --unpad_fmha --exchange_padding --dense_seq_output --enable_stream
        --enable_fuse_dropout --disable_fuse_mask --disable_fuse_scale --disable_fuse_qkv
        --disable_apex_softmax --fused_mha --fused_gelu_bias --fused_gemm_gelu --fused_dropout_add
        --fused_bias_mha --fused_bias_fc --fused_bias_fc_loss_head --no-fused_mha --use_cuda_graph
        --use_ddp --use_gradient_as_bucket_view --use_transformer_engine2 --bypass_amp
        --distributed_lamb --dwu-overlap-reductions --dwu-e5m2-allgather --ddp_type native
        --cuda_graph_mode full_iteration --max_iterations_per_graph 1 --dwu-group-size=0
        --dwu-num-blocks=1 --dwu-num-chunks=1 --dwu-num-rs-pg=1 --dwu-num-ar-pg=1
        --dwu-num-ag-pg=1""",
}


def parsed(*lines, ranks=8, report=lambda note: None):
    return flat(parse_train_config([*" ".join(lines).split(), f"--num_ranks={ranks}"], report))


def rates(options):
    return list(map(build_schedule(build(TrainConfig, vars(options))), range(options.max_steps)))


@pytest.mark.parametrize(
    ("line", "dialect", "team_batch", "optimizer"),
    [
        ("--input_file=a --output_dir=b --train_batch_size=64", "codistill", 64, "muon"),
        ("--input_file=a --output_dir=b --dialect pfnet", "pfnet", 32, "bert_lamb"),
        (f"{PFNET} --train_batch_size=70 --online_distillation=logit", "pfnet", 68, "bert_lamb"),
        (f"{PFNET} --train_batch_size=70 --optimizer=adam", "pfnet", 64, "bert_adam"),
        (f"{NVIDIA} --train_batch_size=8 --gradient_accumulation_steps=4", "nvidia", 64, "lamb"),
        (MLPERF, "mlperf", 18 * 8, "lamb"),
        (f"{NVIDIA} --dialect=codistill", "codistill", 32, "muon"),
        (f"{PFNET} --optimizer=muon", "pfnet", 32, "muon"),
    ],
)
def test_the_batch_and_the_optimizer(line, dialect, team_batch, optimizer):
    options = parsed(line)
    assert options.dialect == dialect
    assert (options.train_batch_size, options.optimizer) == (team_batch, optimizer)
    assert options.precision == ("auto" if dialect == "codistill" else "fp32")


def square_root(x, w):
    return x / w if x < w else (1 - x) ** 0.5


def linear(x, w):
    return x / w if x < w else (1 - x) / (1 - w)


@pytest.mark.parametrize(
    ("line", "factor"),
    [
        (NVIDIA, lambda n: square_root((n + 1) / 90, 0.25)),
        (f"{NVIDIA} --phase2", lambda n: square_root((n + 1) / 90, 0.25)),
        (PFNET, lambda n: square_root((n + 1) / 100, 0.25)),
        (f"{PFNET} --optimizer=adam", lambda n: linear(n / 100, 0.25)),
        (f"{PFNET} --optimizer=adam --phase2", lambda n: linear(n / 90, 0.25)),
        (f"{PFNET} --phase2 --phase1_end_step=180", lambda n: 0.8 * square_root((n + 1) / 90, 0)),
        (MLPERF, lambda n: (n + 1) / 22 if n + 1 < 22 else 1 - (n + 1) / 90),
        (
            f"{MLPERF} --warmup_steps=20 --start_warmup_step=-8",
            lambda n: (n + 9) / 20 if n + 9 < 20 else 1 - (n + 1) / 90,
        ),
    ],
)
def test_the_rate_of_every_update(line, factor):
    options = parsed(line, "--max_steps=90 --learning_rate=2 --warmup_proportion=0.25")
    assert rates(options) == pytest.approx([2 * factor(n) for n in range(90)])


def test_what_phase2_means():
    for line in (NVIDIA, f"{PFNET} --max_steps=1563"):
        options = parsed(line, "--phase2")
        assert (options.phase2, options.phase1_end_step) == (True, 7038)
        assert options.restart_bias_correction
    assert parsed(PFNET, "--phase2 --train_batch_size=256").gradient_accumulation_steps == 4
    options = parsed(MLPERF, "--phase2")
    assert (options.phase2, options.checkpoint_prefix) == (False, "phase2_")


@pytest.mark.parametrize("line", EVERY_FLAG, ids=["pfnet", "nvidia", "mlperf"])
def test_every_flag_is_taken_and_the_idle_ones_are_named(line):
    notes = []
    options = parsed(line, EVERY_FLAG[line], report=notes.append)
    idle = {word.rstrip(":") for note in notes if "no effect" in note for word in note.split()}
    if line == PFNET:
        assert (options.max_steps, options.log_freq, notes) == (100, 2, [])
    elif line == NVIDIA:
        assert (options.precision, str(options.json_summary)) == ("fp16", "x.json")
        assert {"--cuda_graphs", "--allreduce_post_accumulation", "--num_train_epochs"} <= idle
    else:
        assert (options.beta1, options.beta2, options.init_checkpoint) == (0.88, 0.97, "m.ckpt")
        assert options.num_steps_per_checkpoint == -(-500_000 // (18 * 8 * 2))
        assert {"--unpad", "--no-fused_mha", "--dwu-num-ag-pg", "--ddp_type"} <= idle


@pytest.mark.parametrize(
    "flag", ["--profile", "--synthetic_input", "--train_mlm_accuracy_window_size=5"]
)
def test_a_flag_that_cannot_work_is_refused_with_the_reason(flag, refused):
    assert f"{flag.partition('=')[0]} is not supported: " in refused("train", *MLPERF.split(), flag)


def script(rank, line):
    main(["train", *line.split()])


def test_both_phases_of_an_nvidia_script(assets, run):
    common = f"""--output_dir={run} --config_file={assets}/classic.json --do_train --fp16
        --bert_model=bert-large-uncased --allreduce_post_accumulation --train_batch_size=4
        --gradient_accumulation_steps=2 --learning_rate=6e-3 --warmup_proportion=0.5
        --init_loss_scale=1024 --json-summary {run}/dllogger.json --num_workers=0"""
    first = Ranks(2, script, f"{common} --input_dir={assets}/phase1/ --max_steps=4.0").succeeds()
    assert "dialect       nvidia" in first.output and "8 sequences" in first.output
    assert first.output.count("--allreduce_post_accumulation: no effect") == 1
    second = "--max_steps=3 --phase2 --resume_from_checkpoint --phase1_end_step=4"
    Ranks(2, script, f"{common} --input_dir={assets}/phase2/ {second}").succeeds()

    expected = [square_root(t / steps, 0.5) for steps in (4, 3) for t in range(1, steps + 1)]
    assert [row["learning_rate"] / 6e-3 for row in rows(run)] == pytest.approx(expected)
    assert snapshot(run).read(0, "state")["optimizer.step"] == 3
    last = json.loads((run / "dllogger.json").read_text().splitlines()[-1].removeprefix("DLLL "))
    assert last["data"]["final_loss"] == pytest.approx(rows(run)[-1]["loss"])


@pytest.mark.parametrize(("target", "status", "end"), [(1e-4, "success", 3), (0.99, "aborted", 8)])
def test_an_mlperf_script_logs_and_stops_at_its_target(assets, tmp_path, run, target, status, end):
    for split in ("training", "test"):
        (tmp_path / split).mkdir()
        shard = assets / "phase1" / "corpus_training_0.hdf5"  # With enough rows for a right guess.
        shutil.copy(shard, tmp_path / split / "part_0_of_1.hdf5")
    line = f"""--input_dir={tmp_path}/training --eval_dir={tmp_path}/test --output_dir={run}
        --bert_config_path={assets}/classic.json --train_batch_size=4 --max_steps=50 --phase2
        --learning_rate=0.05 --eval_iter_start_samples=20 --eval_iter_samples=16 --num_workers=0
        --target_mlm_accuracy={target} --max_samples_termination=64"""
    line += f" --vocab_file={assets}/phase1/vocab.txt"
    output = Ranks(2, script, line).succeeds().output
    lines = [json.loads(text[9:]) for text in output.splitlines() if text.startswith(":::MLLOG")]
    logged = {each["key"]: each for each in lines}
    assert logged["global_batch_size"]["value"] == 8
    assert logged["run_stop"]["metadata"]["status"] == status
    checks = rows(run, key="eval_mlm_accuracy")
    assert [row["step"] for row in checks] == list(range(3, end + 1, 2))
    assert logged["eval_accuracy"]["value"] == checks[-1]["eval_mlm_accuracy"]
    assert snapshot(run).position.step == end
    assert f"has reached step {end}" in Ranks(2, script, line).succeeds().output
