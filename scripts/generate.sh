#!/bin/bash
# Usage: generate.sh PYTHON [FOLDER]
# Writes the protos' Python code and type stubs under FOLDER (default: the checkout). PYTHON must have the oldest
# supported grpcio-tools, because generated code runs on newer protobuf runtimes and never on older ones.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 out=${2:-.}
"$python" -m grpc_tools.protoc -I protos --python_out="$out" --pyi_out="$out" $(find protos -name '*.proto' | sort)
"$python" -m grpc_tools.protoc -I protos --grpc_python_out="$out" protos/omnictl/v1/*_service.proto
# With the comments, for server reflection.
"$python" -m grpc_tools.protoc -I protos --include_source_info -o "$out/omnictl/v1/protos.binpb" protos/omnictl/v1/*.proto
