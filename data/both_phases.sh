#!/usr/bin/env bash
# Make shards for both phases, in DATA/phase1 and DATA/phase2, with one vocabulary and one
# held-out split. A phase that is already there is left as it is, and an unfinished one goes on.
#
#   data/both_phases.sh DATA TEXT... (--vocab_size N | --tokenizer T | --recipe R) [flags]
#
# LENGTH1 and LENGTH2 set the sequence lengths.
set -euo pipefail
data=${1:?usage: data/both_phases.sh DATA TEXT... [flags of codistill prepare]}
shift

made() {
    [[ ! -e $1/.codistill-partial ]] && compgen -G "$1/*training*" >/dev/null &&
        echo "using the shards in $1"
}

made "$data/phase1" ||
    codistill prepare "$@" --output_dir "$data/phase1" --max_seq_length "${LENGTH1:-128}"
made "$data/phase2" ||
    codistill prepare "$@" --output_dir "$data/phase2" --max_seq_length "${LENGTH2:-512}" \
        --tokenizer "$data/phase1"
