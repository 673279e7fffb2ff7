"""Show a model's best guesses for each [MASK] in your sentences, or in held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from codistill.commands.model_choice import ModelChoice
from codistill.errors import InputError
from codistill.flags import option, parse
from codistill.training.evaluation import evaluation_shards, held_out_rows
from codistill.training.guesses import held_out_prompts, show_guesses
from codistill.training.models import limits_of


@dataclass(frozen=True, kw_only=True)
class FillMaskOptions(ModelChoice):
    text: tuple[str, ...] = option("sentences that contain [MASK]", (), positional=True)
    input_file: str | None = option("take sentences from these held-out shards instead", None)
    num_examples: int = option("how many to take", 5, least=1)


def run(argv: Sequence[str]) -> None:
    options = parse(FillMaskOptions, argv, "codistill fill-mask", __doc__)
    if not options.text and not options.input_file:
        raise InputError("give sentences that contain [MASK], or an --input_file")
    saved = options.open()
    if saved.vocabulary is None:
        raise InputError(f"{saved.origin} has no vocab.txt; give it as --vocab_file")
    model, tokenizer = saved.model(), saved.vocabulary.model_tokenizer()
    for text in options.text:
        print(show_guesses(model, saved.vocabulary, tokenizer.encode(text).ids))
    if options.input_file:
        shards = evaluation_shards(options.input_file, saved.vocabulary, saved.origin)
        rows = held_out_rows(shards, limits_of(saved.config), options.num_examples, batch_size=1)
        for ids, answer in held_out_prompts(rows, saved.vocabulary):
            print(f"{show_guesses(model, saved.vocabulary, ids)}   (it was: {answer})")
