"""The flags as typed keywords. Written by docs/generate.py from the configs; do not edit it."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, Required, TypedDict

StrPath = str | PathLike[str]
Paths = StrPath | Sequence[StrPath]
Text = StrPath | Sequence[StrPath | float]
"""The items of a list are joined with commas."""


class PrepareFlags(TypedDict, total=False):
    output_dir: Required[StrPath]
    recipe: Paths | None
    vocab_size: int | None
    tokenizer_type: Literal["wordpiece", "bpe"] | None
    tokenizer: Text | None
    vocab_file: Paths | None
    shard_format: Literal["pairs", "tokens"] | None
    do_lower_case: bool | None
    max_seq_length: int | None
    max_predictions_per_seq: int | None
    masked_lm_prob: float | None
    whole_word_masking: bool | None
    short_seq_prob: float | None
    dupe_factor: int | None
    test_fraction: float | None
    dedup: Literal["none", "exact", "near"] | None
    text_layout: Literal["auto", "wrapped", "sentences", "paragraphs"] | None
    text_key: Text | None
    encoding: Text | None
    encoding_errors: Literal["strict", "replace"] | None
    seed: int | None
    num_workers: int | None
    num_tasks: int | None
    task_id: int | None
    ray_address: Text | None


class TrainFlags(TypedDict, total=False):
    recipe: Paths | None
    seed: int | None
    print_config: bool | None
    dry_run: bool | None
    gpus: Text | None
    link_mbps: float | None
    text: Paths | None
    input_file: Text | None
    input_weights: Text | None
    tokenizer: Text | None
    vocab_file: Paths | None
    vocab_size: int | None
    text_key: Text | None
    encoding: Text | None
    encoding_errors: Literal["strict", "replace"] | None
    max_seq_length: int | None
    masked_lm_prob: float | None
    extra_masking: float | None
    extra_masking_falls: Literal["in_cooldown", "throughout"] | None
    train_batch_size: int | None
    gradient_accumulation_steps: int | None
    dynamic_masking: bool | None
    whole_word_masking: bool | None
    num_workers: int | None
    config_file: Paths | None
    init_checkpoint: Text | None
    local_init: bool | None
    new_head: bool | None
    disable_weight_tying: bool | None
    max_steps: int | None
    epochs: float | None
    max_tokens: int | None
    learning_rate: float | Literal["auto"] | None
    warmup_proportion: float | None
    warmup_steps: float | None
    start_warmup_step: float | None
    lr_schedule: Literal["polynomial", "wsd"] | None
    cooldown_proportion: float | None
    cooldown_steps: int | None
    lr_decay_power: float | None
    lr_decay_steps: int | None
    lr_step_offset: int | None
    optimizer: Literal["lamb", "adam", "muon", "bert_lamb", "bert_adam"] | None
    weight_decay_rate: float | None
    embedding_lr_scale: float | None
    beta1: float | None
    beta2: float | None
    max_grad_norm: float | None
    ema_decay: float | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    loss_scale: float | None
    init_loss_scale: float | None
    max_skipped_steps: int | None
    online_distillation: Literal["none", "original", "overlap", "logit", "family", "weights"] | None
    num_teams: int | None
    burnin_steps: int | None
    distillation_steps: int | None
    distillation_weight: float | None
    distillation_loss: Literal["kl_divergence", "cross_entropy", "forward_kl", "reverse_kl"] | None
    distillation_temperature: float | None
    peer_dropout: bool | None
    topology: Literal["all", "ring"] | None
    swap_precision: Literal["fp32", "bf16", "int8"] | None
    swap_delay: int | None
    logit_payload: Literal["dense", "topk", "sampled"] | None
    logit_payload_size: int | None
    exchange_dir: Paths | None
    team_index: int | None
    max_staleness: int | None
    max_peer_gap: float | None
    diloco_steps: int | None
    diloco_lr: float | Literal["auto"] | None
    diloco_momentum: float | Literal["auto"] | None
    diloco_bits: int | None
    diloco_density: float | None
    diloco_fragments: int | None
    diloco_delay: int | None
    diloco_reduce_scatter: bool | None
    diloco_deadline: float | None
    diloco_checkpoint_rounds: int | None
    teacher: Text | None
    teacher_config_file: Paths | None
    teacher_precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    teacher_ranks: int | None
    teacher_cache: Paths | None
    teacher_weight: float | None
    teacher_temperature: float | None
    teacher_loss: Literal["kl_divergence", "cross_entropy", "forward_kl", "reverse_kl"] | None
    task_weight: float | None
    hidden_weight: float | None
    init_teacher_layers: Text | None
    output_dir: Required[StrPath]
    num_steps_per_checkpoint: int | None
    keep_n_most_recent_checkpoints: int | None
    first_checkpoint_step: int | None
    skip_checkpoint: bool | None
    steps_this_run: int | None
    resume_from_checkpoint: bool | None
    resume_step: int | None
    resume_from: Paths | None
    resume_teams: Text | None
    allow_changes: Text | None
    phase2: bool | None
    phase1_end_step: int | None
    cache_dir: Paths | None
    shard_cache_gb: float | None
    eval_steps: int | None
    eval_on_start: bool | None
    eval_dir: Text | None
    num_eval_examples: int | None
    eval_batch_size: int | None
    target_mlm_accuracy: float | None
    log_freq: int | None
    report_to: Literal["wandb", "mlflow", "tensorboard"] | Sequence[Literal["wandb", "mlflow", "tensorboard"]] | None  # noqa: E501  # fmt: skip
    disable_progress_bar: bool | None
    num_ranks: int | None
    tensor_parallel_size: int | None
    tensor_parallel: Literal["vocabulary", "all"] | None
    fsdp: bool | None
    timeout: float | None
    checkpoint_activations: bool | None
    compile: bool | None
    tf32: bool | None
    deterministic: bool | None
    dialect: Literal["codistill", "pfnet", "nvidia", "mlperf"] | None
    restart_bias_correction: bool | None
    init_moments: bool | None
    eval_iter_samples: int | None
    eval_iter_start_samples: int | None
    checkpoint_prefix: Text | None
    mlperf_log: bool | None
    json_summary: Paths | None
    max_predictions_per_seq: int | None
    bert_model: Text | None
    local_rank: int | None


class DistillFlags(TypedDict, total=False):
    recipe: Paths | None
    seed: int | None
    print_config: bool | None
    dry_run: bool | None
    gpus: Text | None
    text: Paths | None
    input_file: Text | None
    input_weights: Text | None
    text_key: Text | None
    encoding: Text | None
    encoding_errors: Literal["strict", "replace"] | None
    max_seq_length: int | None
    masked_lm_prob: float | None
    extra_masking: float | None
    train_batch_size: int | None
    gradient_accumulation_steps: int | None
    whole_word_masking: bool | None
    num_workers: int | None
    max_steps: int | None
    epochs: float | None
    max_tokens: int | None
    learning_rate: float | Literal["auto"] | None
    warmup_proportion: float | None
    warmup_steps: float | None
    start_warmup_step: float | None
    lr_schedule: Literal["polynomial", "wsd"] | None
    cooldown_proportion: float | None
    cooldown_steps: int | None
    lr_decay_power: float | None
    lr_decay_steps: int | None
    lr_step_offset: int | None
    optimizer: Literal["lamb", "adam", "muon", "bert_lamb", "bert_adam"] | None
    weight_decay_rate: float | None
    embedding_lr_scale: float | None
    beta1: float | None
    beta2: float | None
    max_grad_norm: float | None
    ema_decay: float | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    loss_scale: float | None
    init_loss_scale: float | None
    max_skipped_steps: int | None
    distillation_weight: float | None
    teacher_precision: Literal["auto", "fp32", "bf16", "fp16"] | None
    teacher_ranks: int | None
    teacher_weight: float | None
    teacher_temperature: float | None
    teacher_loss: Literal["kl_divergence", "cross_entropy", "forward_kl", "reverse_kl"] | None
    task_weight: float | None
    hidden_weight: float | None
    output_dir: Required[StrPath]
    num_steps_per_checkpoint: int | None
    keep_n_most_recent_checkpoints: int | None
    first_checkpoint_step: int | None
    skip_checkpoint: bool | None
    steps_this_run: int | None
    resume_from_checkpoint: bool | None
    resume_step: int | None
    resume_from: Paths | None
    allow_changes: Text | None
    cache_dir: Paths | None
    shard_cache_gb: float | None
    eval_steps: int | None
    eval_on_start: bool | None
    eval_dir: Text | None
    num_eval_examples: int | None
    eval_batch_size: int | None
    log_freq: int | None
    report_to: Literal["wandb", "mlflow", "tensorboard"] | Sequence[Literal["wandb", "mlflow", "tensorboard"]] | None  # noqa: E501  # fmt: skip
    disable_progress_bar: bool | None
    num_ranks: int | None
    timeout: float | None
    checkpoint_activations: bool | None
    compile: bool | None
    tf32: bool | None
    deterministic: bool | None
    num_layers: Required[int | Sequence[int]]
    hidden_size: int | Sequence[int] | None
    teacher_kind: Literal["masked_lm", "classifier", "cross_encoder", "embedder"] | None
    text_column: str | Sequence[str] | None
    label_column: Text | None
    task_type: Literal["classification", "regression", "tagging"] | None
    label_names: str | Sequence[str] | None
    skip_labels: str | Sequence[str] | None
    metric: Literal["accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearman"] | None  # noqa: E501  # fmt: skip
    delimiter: Text | None
    quoting: Literal["csv", "none"] | None
    header: bool | None
    decimal: Literal["point", "comma"] | None
    train_file: Paths | None
    eval_file: Paths | None


class FinetuneFlags(TypedDict, total=False):
    team: int | None
    step: int | None
    config_file: Paths | None
    vocab_file: Paths | None
    output_dir: Required[StrPath]
    seed: int | None
    text_column: str | Sequence[str] | None
    label_column: Text | None
    task_type: Literal["classification", "regression", "tagging"] | None
    label_names: str | Sequence[str] | None
    skip_labels: str | Sequence[str] | None
    metric: Literal["accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearman"] | None  # noqa: E501  # fmt: skip
    delimiter: Text | None
    quoting: Literal["csv", "none"] | None
    header: bool | None
    decimal: Literal["point", "comma"] | None
    train_file: Required[StrPath]
    eval_file: Required[StrPath]
    encoding: Text | None
    encoding_errors: Literal["strict", "replace"] | None
    new_head: bool | None
    learning_rate: float | None
    num_train_epochs: float | None
    max_steps: int | None
    train_batch_size: int | None
    max_seq_length: int | None
    optimizer: Literal["adam", "lamb", "muon"] | None
    warmup_proportion: float | None
    weight_decay_rate: float | None
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None
