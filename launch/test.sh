#!/usr/bin/env bash
# Install and run the tests. Arguments go to pytest, and --all adds the slow tests.
set -euo pipefail
cd "$(dirname "$0")/.."
. launch/setup.sh dev
pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
