#!/usr/bin/env bash
# On a machine with a GPU: run the tests, whose jobs then train on it, and the benchmark.
# Arguments go to benchmarks/throughput.py.
set -euo pipefail
cd "$(dirname "$0")/.."
. launch/setup.sh dev
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")'
launch/test.sh
python benchmarks/throughput.py "$@"
