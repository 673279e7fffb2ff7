"""Show a model's best guesses for each [MASK] in your sentences, or in held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from codistill.cli.model_choice import ModelChoice
from codistill.errors import InputError
from codistill.options.fields import Condition, option
from codistill.options.flags import parse

_PROMPT_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class Config(ModelChoice):
    text: tuple[str, ...] = option("sentences that contain [MASK]", (), positional=True)
    input_file: str | None = option("take sentences from these held-out shards instead", None)
    num_examples: int = option(
        "how many to take", 5, least=1, when=Condition(lambda o: o.input_file, "with --input_file")
    )


def run(argv: Sequence[str]) -> None:
    config = parse(Config, argv, "fill-mask", __doc__)
    from codistill.eval.fill_mask import held_out_prompts, show_predictions
    from codistill.eval.held_out import evaluation_shards, held_out_rows
    from codistill.models.config import limits_of

    if not config.text and not config.input_file:
        raise InputError("give sentences that contain [MASK], or an --input_file")
    saved = config.open()
    if saved.vocabulary is None:
        raise InputError(
            f"{saved.origin} has no vocab.txt or tokenizer.json; give it as --vocab_file"
        )
    model, tokenizer = saved.model(), saved.vocabulary.model_tokenizer()
    for text in config.text:
        text = text.replace("[MASK]", saved.vocabulary.special_tokens["mask_token"])
        print(show_predictions(model, saved.vocabulary, tokenizer.encode(text).ids))
    if config.input_file:
        shards = evaluation_shards(config.input_file, saved.vocabulary, saved.origin)
        limits = limits_of(saved.config, vocabulary=saved.vocabulary)
        length = min(_PROMPT_TOKENS, limits.max_length)
        rows = held_out_rows(shards, limits, config.num_examples, batch_size=1, length=length)
        for ids, answer in held_out_prompts(rows, saved.vocabulary):
            print(f"{show_predictions(model, saved.vocabulary, ids)}   (it was: {answer})")
