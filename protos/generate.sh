#!/bin/sh
# Regenerates the Python code and type stubs beside each .proto file.
#
# Run it with an environment of its own, since code from newer generators refuses older runtimes:
#   python3.11 -m venv /tmp/protoc
#   /tmp/protoc/bin/pip install grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<81'
#   protos/generate.sh /tmp/protoc
set -eu
environment=$(cd "${1:?usage: generate.sh ENVIRONMENT}" && pwd)
cd "$(dirname "$0")"
PATH="$environment/bin:$PATH" python -m grpc_tools.protoc --proto_path=. \
    --python_out=. --grpc_python_out=. --mypy_out=quiet:. --mypy_grpc_out=quiet:. \
    sampler_protos/v1/*.proto
