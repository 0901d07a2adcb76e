#!/bin/bash
# Usage: check_generated.sh PYTHON
# Fails if the committed code is not what generate.sh would write now, or if any of it has lost its proto.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/fresh" "$work/committed"

bash scripts/generate.sh "$1" "$work/fresh"
find omnictl -name '*_pb2*.py' -o -name '*_pb2*.pyi' -o -name '*.binpb' | tar -cf - -T - | tar -xf - -C "$work/committed"
if ! (cd "$work" && diff --recursive --brief committed fresh); then
    echo 'The generated code is stale: run `make protos`, and delete what no proto gives any more.' >&2
    exit 1
fi
