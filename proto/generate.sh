#!/bin/sh
# Writes the Python stubs into the package, or into the folder that is given.
set -eu
cd "$(dirname "$0")/.."
out=${1:-service}
"${PYTHON:-.venv/bin/python}" -m grpc_tools.protoc --proto_path=proto \
    --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" proto/espalier/v1/espalier.proto
