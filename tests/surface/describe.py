"""Describes the public surface of docs/api.md as JSON, using only what is public."""

import argparse
import dataclasses
import hashlib
import inspect
import io
import json
import zlib
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from unittest.mock import patch

import grpc
import numpy as np
import torch
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc

import trainer_bridge
from sampler.cli.main import main
from sampler_kernels import backends, operands
from tests.processes import ROOT
from tests.servers import serve
from tests.tiny import tiny_model

OWN_PACKAGES = "trainer_bridge", "sampler_protos", "sampler_kernels"
SPECIAL_METHODS = "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__"
STATES = "loading", "serving", "updating", "asleep", "needs_weights", "draining", "failed"
HEALTH_NAMES = "", "moe_sampler.v1.Sampler", *(f"state/{state}" for state in STATES)
PROBE_VALUES = "0", "1", "-1", "0.5", "100000", "word"


def parameters(function):
    described = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        entry = {"kind": parameter.kind.name}
        if parameter.kind < parameter.KEYWORD_ONLY:
            entry["position"] = position
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        entry["required"] = not variadic and "default" not in entry
        described[parameter.kind.name if variadic else parameter.name] = entry
    return described


def function(value):
    awaited = inspect.iscoroutinefunction(inspect.unwrap(value))
    return {"parameters": parameters(value), "async": awaited}


def is_own(cls):
    return cls.__module__.startswith(OWN_PACKAGES)


def a_class(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "_fields", ())
    members = {
        name: function(getattr(cls, name)) if callable(getattr(cls, name)) else "attribute"
        for base in filter(is_own, cls.__mro__)
        for name in vars(base)
        if name not in fields and (not name.startswith("_") or name in SPECIAL_METHODS)
    }
    described = {"bases": [base.__name__ for base in cls.__mro__ if not is_own(base)]}
    with suppress(ValueError):  # A plain exception has no signature.
        described["parameters"] = parameters(cls)
    return described | {"fields": fields, "members": members}


def bridge():
    values = {name: getattr(trainer_bridge, name) for name in trainer_bridge.__all__}
    return {name: (a_class if inspect.isclass(v) else function)(v) for name, v in values.items()}


def trl_trainer():
    from trl import GRPOTrainer

    from trainer_bridge.trl import SamplerGRPOTrainer

    return {
        "is a GRPOTrainer": issubclass(SamplerGRPOTrainer, GRPOTrainer),
        "parameters": parameters(SamplerGRPOTrainer),
    }


def back_end_types():
    names = "MoeBackend", "AttentionBackend", "UnsupportedError"
    types = {f"backends.{name}": getattr(backends, name) for name in names}
    for name, value in vars(operands).items():
        if inspect.isclass(value) and is_own(value):
            types[f"operands.{name}"] = value
    return {name: a_class(cls) for name, cls in types.items()} | {"operands.PAGE": operands.PAGE}


def flags(parser):
    described, positions = {}, iter(range(100))
    for action in parser._actions:
        entry = {"nargs": action.nargs, "required": action.required}
        if not action.required:
            entry["default"] = repr(action.default)
        if action.nargs != 0:
            values = [*map(str, action.choices or ()), *PROBE_VALUES]
            entry["accepts"] = [value for value in values if accepts(action, value)]
            entry["repeats"] = isinstance(action, argparse._AppendAction)
        for name in action.option_strings or [f"argument {next(positions)}"]:
            described[name] = entry
    return described


def accepts(action, text):
    try:
        value = (action.type or str)(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return action.choices is None or value in action.choices


def commands():
    parsing = patch.object(argparse.ArgumentParser, "parse_args", autospec=True)
    with parsing as parse_args, suppress(SystemExit):
        parse_args.side_effect = SystemExit
        main([])
    parser = parse_args.call_args.args[0]
    [subparsers] = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return {name: flags(command) for name, command in subparsers.choices.items()}


def proto_scope(prefix, messages, enums):
    described = {
        f"{prefix}.{enum.name}": {value.name: value.number for value in enum.value}
        for enum in enums
    }
    for message in messages:
        name = f"{prefix}.{message.name}"
        described[name] = {field.name: proto_field(message, field) for field in message.field}
        described |= proto_scope(name, message.nested_type, message.enum_type)
    return described


def proto_field(message, field):
    kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
    if field.proto3_optional:
        kind = f"optional {kind}"
    elif field.HasField("oneof_index"):
        kind = f"oneof {message.oneof_decl[field.oneof_index].name} {kind}"
    elif field.label == field.LABEL_REPEATED:
        kind = f"repeated {kind}"
    return f"{kind} = {field.number}"


def proto_file(file):
    described = proto_scope(file.package, file.message_type, file.enum_type)
    for service in file.service:
        described[f"{file.package}.{service.name}"] = {
            rpc.name: f"{'stream ' * rpc.client_streaming}{rpc.input_type} -> "
            f"{'stream ' * rpc.server_streaming}{rpc.output_type}"
            for rpc in service.method
        }
    return described


def wire():
    described = {}
    for name in "sampler", "weights", "placement":
        messages = import_module(f"sampler_protos.v1.{name}_pb2")
        stubs = import_module(f"sampler_protos.v1.{name}_pb2_grpc")
        described[name] = proto_file(
            FileDescriptorProto.FromString(messages.DESCRIPTOR.serialized_pb)
        )
        described[name]["stubs"] = [
            key for key in vars(stubs) if key.endswith(("Stub", "Servicer", "_to_server"))
        ]
    return described


def stored_file(name):
    [path] = (ROOT / "tests").rglob(name)
    return path


def stored_files():
    paths = sorted((ROOT / "tests").rglob("*-v1.*"))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def json_types(value):
    if isinstance(value, dict):
        return {key: json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"each": json_types(value[0])} if value else {}
    return type(value).__name__


def json_output(server, command, *more):
    with redirect_stdout(io.StringIO()) as output:
        assert main([command, "--json", "--address", server.address, *map(str, more)]) == 0
    return json_types(json.loads(output.getvalue()))


def metrics(server):
    return {
        sample.name: f"{family.type} by {sorted(sample.labels)}"
        for family in server.metric_families()
        for sample in family.samples
        if sample.name.startswith("moe_sampler_") and not sample.name.endswith("_created")
    }


def health(server):
    """Each name's answer while the server is serving. An unknown name raises."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return {
            name: check(health_pb2.HealthCheckRequest(service=name)).status for name in HEALTH_NAMES
        }


def lone_server(server):
    prompt = "--ids", "5,6", "--max-new-tokens", 2, "--top-k", 3, "--routes"
    return {
        "generate --json": json_output(server, "generate", *prompt),
        "status --json": json_output(server, "status"),
        "health": health(server),
        "metrics": metrics(server),
    }


def fleet(server, *access):
    """It must have answered a call."""
    return {"status --json": json_output(server, "status", *access), "metrics": metrics(server)}


@contextmanager
def serve_fixed_model(folder, *more):
    """Its weights are the same on any machine, and its vocabulary spans three chunks of a draw.

    Every token uses every expert, so that no rounding can change a route.
    """
    model = tiny_model("mixtral", vocab_size=2500, num_local_experts=2)
    for name, weight in model.named_parameters():
        generator = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream is frozen.
        weight.data = torch.from_numpy(generator.randint(-64, 65, weight.shape) / 256).float()
        weight.data += "norm" in name
    model.save_pretrained(folder)
    with serve(folder, "--kv-tokens", 4096, "--metrics-port", 0, *more) as server:
        yield server


def draws(server, nudge=1.0):
    """The seed and the tokens of some rollouts. `nudge` scales their temperatures."""
    calls = {
        "one seed": {"seed": 0, "temperature": nudge},
        "a seed per prompt": {"seed": [7, 2**64 - 1], "temperature": 0.7 * nudge},
        "top-k": {"seed": 2**40 + 1, "temperature": 1.5 * nudge, "top_k": 20},
        "top-p": {"seed": 3, "temperature": 0.5 * nudge, "top_p": 0.8},
    }
    common = {"n": 2, "max_new_tokens": 12, "ignore_eos": True}
    with trainer_bridge.SamplerClient(server.address) as client:
        return {
            f"{name}, prompt {r.prompt_index}, sample {r.sample_index}": f"{r.seed} {r.token_ids}"
            for name, settings in calls.items()
            for group in client.generate([[5, 17, 3], range(70)], **common, **settings)
            for r in group
        }
