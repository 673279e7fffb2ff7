"""What `--text` adds to a run: token shards before it, and an exported model after it."""

import hashlib
import re
import time
from pathlib import Path
from threading import Thread

from codistill.checkpoint.export import export
from codistill.checkpoint.loading import open_model
from codistill.checkpoint.resume import committed
from codistill.checkpoint.search import candidates
from codistill.compat.loading import LegacyHints
from codistill.config import TrainConfig
from codistill.data.prepare import prepare
from codistill.data.prepare_config import PrepareConfig
from codistill.data.text import find_text_files
from codistill.data.tokenizer import find_vocabulary, open_vocabulary
from codistill.data.vocabulary import Vocabulary
from codistill.distributed.watchdog import Watchdog
from codistill.storage.local import await_file, write_text
from codistill.storage.outputs import holds, move_aside
from codistill.utils.errors import InputError
from codistill.utils.options import replace

_SHARDS, _EXPORT, _WHOLE = "shards", "model", ".prepared"
_USUAL_LENGTH = 512
_POLL_SECONDS = 0.05


def with_prepared_text(config: TrainConfig, elsewhere: Path | None = None) -> TrainConfig:
    """The config with shards of its `--text` as its input. They are made if they are not there.

    New shards go in the run's folder, unless `elsewhere` is given.
    """
    data, run = config.data, config.checkpoint.output_dir
    if not data.text:
        return config
    vocabulary, folders = _vocabulary(config), []
    for paths in [(path,) for path in data.text] if data.weights else [data.text]:
        files = find_text_files(paths, exclude=run, encoding=data.encoding)
        # A copy of the text is the same text, wherever it lies and whenever it was made.
        sizes = [(file.name, file.stat().st_size) for file in files]
        made_from = sizes, data.text_key, data.encoding, vocabulary.fingerprint
        name = re.sub(r"[^\w.-]+", "_", paths[0].resolve().name) or "text"
        place = Path(_SHARDS, hashlib.sha256(repr(made_from).encode()).hexdigest()[:12], name)
        if not ((folder := run / place) / _WHOLE).exists():
            folder = (elsewhere or run) / place
            for left in folder.glob("[!.]*"):  # From a job that died as it moved them into place.
                left.unlink()
            how = PrepareConfig(
                text=paths,
                output_dir=folder,
                vocab_size=len(vocabulary),
                shard_format="tokens",
                max_seq_length=_USUAL_LENGTH,
                text_key=data.text_key,
                encoding=data.encoding,
                encoding_errors=data.encoding_errors,
            )
            print(f"{folder}: {prepare(how, vocabulary, files)}", flush=True)
            write_text(folder / _WHOLE, "")
        folders.append(str(folder))
    return replace(config, input_file=",".join(folders))


def prepare_on_first_rank(config: TrainConfig, watchdog: Watchdog) -> TrainConfig:
    """Every rank calls this. It may outlast `--timeout`, for as long as the first rank is alive."""
    first, store = watchdog.context.rank == 0, watchdog.new_store()

    def wait() -> None:
        heard = None
        while not store.check(["text/prepared"]):
            if heard != (heard := store.add("text/heartbeat", int(first))):
                watchdog.waiting_for("rank 0 to prepare the text")
            time.sleep(_POLL_SECONDS if first else 10 * _POLL_SECONDS)

    (waiter := Thread(target=wait, daemon=True)).start()
    if first:
        watchdog.new_store().set("text/prepared", with_prepared_text(config).data.input_file)
    waiter.join()
    config = replace(config, input_file=store.get("text/prepared").decode())
    for folder in config.data.sources:
        await_file(Path(folder, _WHOLE))
    return config


def export_once(config: TrainConfig) -> None:
    run = config.checkpoint.output
    if not holds(run / _EXPORT, "config.json", "model.safetensors"):
        export(open_model(str(run)), run / _EXPORT)
    print(f"{run / _EXPORT} holds the model, for transformers' from_pretrained", flush=True)


def set_export_aside(config: TrainConfig) -> None:
    """A run that goes further will export again."""
    if config.data.text and (aside := move_aside(config.checkpoint.output / _EXPORT)):
        print(f"moved the earlier export to {aside}", flush=True)


def _vocabulary(config: TrainConfig) -> Vocabulary:
    if given := config.data.tokenizer or config.data.vocab_file:
        return open_vocabulary(given)
    saving, init = config.checkpoint, config.init
    for snapshot in filter(None, map(committed, candidates(saving.output_dir))):
        if vocabulary := find_vocabulary(snapshot.folder):  # The first model may be gone by now.
            return vocabulary
    model = init.init_checkpoint or saving.resume_from or config.teacher.model
    hints = LegacyHints(init.config_file if init.init_checkpoint else config.teacher.config_file)
    if model and (vocabulary := hints.open(str(model), any_team=True).vocabulary):
        return vocabulary
    lack = f"{model} has none" if model else "there is no --init_checkpoint to take one from"
    raise InputError(
        f"--text needs a tokenizer, and {lack}; give --tokenizer, which may be the folder in "
        "which `codistill prepare --vocab_size` has trained one"
    )
