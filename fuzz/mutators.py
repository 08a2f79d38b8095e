"""Mutations that keep a format's frame whole. A changed byte mostly ends at the first check of syntax."""

import contextlib
import json
import random
import re

import atheris
from google.protobuf.message import DecodeError

from xprof_frames.proto.hlo_pb2 import BufferAssignmentProto, HloProto

_INTEGERS = [0, 1, 2, 3, -1, 64, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
_JSON_VALUES = [*_INTEGERS, *map(str, _INTEGERS), 2**130, 0.5, 1e308, "", "nan", None, True, [], {}]
_SQL_WORDS = (
    "a b name t.a 0 1 2 0.5 1e3 5ms s null 'x' + - * / // % ^ = > || :: ( ) [ ] , . ; "
    "as int double and not in is "
    "between case when then else end select from where group order by having over filter distinct union join "
    "sum( power( abs( count(*) cast( (a*b*2) (b//a) (a%b)"
)


def _mutated_text(text):
    return atheris.Mutate(text.encode(errors="replace"), 2 * len(text) + 16).decode(errors="replace")


def _slots(value):
    """Each object or list within a JSON value, with each of its keys or positions."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _slots(value[key])


def json_values(data, max_size, seed):
    """Replaces, renames or removes one value of a JSON document."""
    chance = random.Random(seed)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not (slots := list(_slots(document))) or chance.random() < 0.2:
        return atheris.Mutate(data, max_size)
    (owner, key), (other, other_key) = chance.choices(slots, k=2)
    copy = json.loads(json.dumps(other[other_key]))
    action = chance.choice(["edge", "edge", "copy", "text", "add", "remove"])
    if action == "remove":
        del owner[key]
    elif action == "add" and isinstance(owner, dict):
        owner[chance.choice([str(other_key), _mutated_text(key)])] = copy
    elif action == "text":
        owner[key] = _mutated_text(str(owner[key]))
    else:
        owner[key] = chance.choice(_JSON_VALUES) if action == "edge" else copy
    return json.dumps(document, separators=(",", ":")).encode()[:max_size]


def sql_words(data, max_size, seed):
    """Puts up to two words of SQL in the place of up to two others."""
    chance = random.Random(seed)
    if chance.random() < 0.2:
        return atheris.Mutate(data, max_size)
    words = re.findall(r"\s*(?:[\w.]+|//|::|\S)", data.decode(errors="replace"))
    start = chance.randint(0, len(words))
    new = chance.choices(_SQL_WORDS.split(), k=chance.randint(0, 2))
    words[start : start + chance.randint(0, 2)] = [f" {word} " for word in new]
    return "".join(words).encode()[:max_size]


def _fields(message):
    """Each field that is set at any depth, with its message. Maps are left out."""
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            continue
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _scalar(old, peers, chance):
    if isinstance(old, bool):
        return not old
    if peers and chance.random() < 0.4:
        return chance.choice(peers)
    if isinstance(old, bytes):
        return atheris.Mutate(old, 2 * len(old) + 16)
    return _mutated_text(old) if isinstance(old, str) else chance.choice([*_INTEGERS, old + 1, old - 1])


def _change_a_field(fields, chance):
    message, field = chance.choice(fields)
    if chance.random() < 0.2:
        field = chance.choice(message.DESCRIPTOR.fields)  # which may not be set yet
    value = getattr(message, field.name)
    if chance.random() < 0.15 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        peers = [getattr(each, field.name) for each, other in fields if other == field]
        setattr(message, field.name, _scalar(value, peers, chance))
    elif not value:
        value.append(chance.choice(_INTEGERS))
    elif field.message_type or chance.random() < 0.3:
        chance.choice([value.pop, value.reverse, lambda: value.append(value[0])])()
    else:
        position = chance.randrange(len(value))
        value[position] = _scalar(value[position], list(value), chance)


def hlo_fields(data, max_size, seed):
    """Changes a few fields of an HloProto and of its buffer assignment."""
    chance = random.Random(seed)
    try:
        proto = HloProto.FromString(data)
        assignment = BufferAssignmentProto.FromString(proto.buffer_assignment)
    except DecodeError:
        return atheris.Mutate(data, max_size)
    fields = [*_fields(proto.hlo_module), *_fields(assignment)]
    if not fields or chance.random() < 0.05:
        return atheris.Mutate(data, max_size)
    for _ in range(chance.randint(1, 6)):
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # the field cannot hold that value
            _change_a_field(fields, chance)
    proto.buffer_assignment = assignment.SerializeToString()
    return proto.SerializeToString()[:max_size]
