#!/usr/bin/env bash
# From nothing to a model that fills in masks, trained by two teams that exchange very little.
#
#   launch/quickstart.sh [TEXT...]
#
# Without TEXT it uses the English that ships with Python. Results go to OUT, by default a new
# temporary folder. Given the same OUT again, it goes on from where it stopped.
set -euo pipefail
# shellcheck source=launch/setup.sh
. "$(dirname "$0")/setup.sh" ""
out=${OUT:-$(mktemp -d "${TMPDIR:-/tmp}/codistill-quickstart.XXXXXX")}

# Run a command in a process group of its own, and pass a stop signal on. Training then saves.
stoppable() {
    set -m
    "$@" &
    set +m
    trap 'kill -- -$! 2>/dev/null || true; wait; exit 143' TERM INT HUP
    wait $!
    trap - TERM INT HUP
}

echo "== Preparing text in $out"
prompts=(--input_file "$out/data/phase1")
if (($# == 0)); then
    [[ -f $out/text.txt ]] || codistill sample-text "$out/text.txt"
    set -- "$out/text.txt"
    prompts=(
        "Return [MASK] if the file exists, False otherwise."
        "If the key is not found, an exception is [MASK]."
        "This method can be [MASK] to create a new object."
        "Return the [MASK] of bytes written to the file."
    )
fi
LENGTH1=32 LENGTH2=128 stoppable "$root/data/both_phases.sh" "$out/data" "$@" --recipe demo

echo "== Training two teams that average their weights, then phase 2 at the longer length"
flags=(--recipe slow-link --recipe demo)
held_out=$out/data/phase1/corpus_test_0.hdf5
stoppable "$root/launch/pretrain.sh" "$out/data" "$out/run" "${flags[@]}"

echo "== Exporting the best team"
[[ -f $out/model/config.json ]] || stoppable codistill export "$out/run" --output_dir "$out/model"
codistill fill-mask "$out/model" "${prompts[@]}"
echo "== The model is in $out/model, and the metrics are in $out/run"
if [[ -f $held_out ]]; then
    python "$root/launch/closing_figure.py" "$out/model" "$out/data/phase1"
else
    echo "The text is too short to hold any out, so the model's accuracy is not measured."
fi
