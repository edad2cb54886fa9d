"""The check of the public surface lets additions through, and nothing else."""

import argparse
from collections import namedtuple
from dataclasses import field, make_dataclass

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from sampler_protos.v1 import sampler_pb2
from tests.surface import describe
from tests.surface.compatibility import assert_kept, breaks, recorded


def assert_verdict(old, new, cause):
    """`cause` is part of the complaint, or None if there must be none."""
    found = "\n".join(breaks(old, new))
    assert cause in found if cause else not found


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, None),
        (lambda a=0, b=1, *, c=2, **more: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda x, b=1, *, c=2: 0, "a is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "b/position was 1"),
        (lambda a, b=1, *, c=3: 0, "c/default was '2'"),
        (lambda a, b, *, c=2: 0, "b/required"),
        (lambda a, *, b=1, c=2: 0, "b/kind"),
        (lambda a, /, b=1, *, c=2: 0, "a/kind"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_a_function_may_only_gain_optional_arguments(new, cause):
    assert_verdict(describe.function(lambda a, b=1, *, c=2: 0), describe.function(new), cause)


def record(*fields, **methods):
    cls = make_dataclass("Record", fields, namespace=methods, kw_only=True)
    cls.__module__ = "trainer_bridge"
    return describe.a_class(cls)


def test_a_class_may_only_gain_methods_and_optional_fields():
    def method(self): ...

    async def awaited(self): ...

    old = record("a", "b", run=method)
    for new, cause in [
        (record("a", ("c", int, field(default=0)), "b", run=method, more=method), None),
        (record("a", run=method), "fields has lost 'b'"),
        (record("a", "b", "c", run=method), "c is new and required"),
        (record("a", "b"), "run is gone"),
        (record("a", "b", run=awaited), "run/async"),
    ]:
        assert_verdict(old, new, cause)
    pairs = [namedtuple("Pair", order, module="sampler_kernels") for order in ("a b", "b a")]
    assert_verdict(*map(describe.a_class, pairs), "a/position")


def command(name="--size", more=None, **settings):
    parser = argparse.ArgumentParser()
    parser.add_argument(name, **{"type": int, "default": 2, "choices": [2, 3]} | settings)
    if more is not None:
        parser.add_argument("--more", **more)
    return describe.flags(parser)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (command(choices=[2, 3, 4]), None),
        (command(more={"default": 1}), None),
        (command(more={"required": True}), "--more is new and required"),
        (command("--length"), "--size is gone"),
        (command(default=3), "--size/default"),
        (command(choices=[2]), "accepts has lost '3'"),
        (command(required=True), "--size/required"),
        (command(nargs=2), "--size/nargs"),
    ],
)
def test_a_command_may_only_gain_choices_and_optional_flags(new, cause):
    assert_verdict(command(), new, cause)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda file, message: message.field.add(name="more", number=99), None),
        (lambda file, message: file.service[0].method.add(name="More"), None),
        (lambda file, message: file.enum_type[0].value.add(name="MORE", number=99), None),
        (lambda file, message: message.field.pop(0), "prompts is gone"),
        (lambda file, message: setattr(message.field[0], "number", 99), "= 99"),
        (lambda file, message: message.field[0].ClearField("label"), "was 'repeated"),
        (lambda file, message: file.enum_type[0].value.pop(1), "is gone"),
        (lambda file, message: file.service[0].method.pop(0), "Generate is gone"),
        (lambda file, message: file.service[0].method[0].ClearField("server_streaming"), "stream"),
    ],
)
def test_the_wire_may_only_gain_fields_values_and_rpcs(edit, cause):
    file = FileDescriptorProto.FromString(sampler_pb2.DESCRIPTOR.serialized_pb)
    old = describe.proto_file(file)
    edit(file, next(message for message in file.message_type if message.name == "GenerateRequest"))
    assert_verdict(old, describe.proto_file(file), cause)


@pytest.mark.parametrize("part", recorded())
def test_no_recorded_entry_can_go_or_change_unnoticed(part):
    old = recorded()[part]
    assert old
    for key in old:
        assert_verdict(old, {k: v for k, v in old.items() if k != key}, f"{key} is gone")
        assert_verdict(old, old | {key: "changed"}, "is now 'changed'")
    with pytest.raises(AssertionError, match="is gone"):
        assert_kept(part, {})
