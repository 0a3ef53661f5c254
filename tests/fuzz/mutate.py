"""Spoils good inputs: as bytes, as JSON, and as messages that still parse."""

import json
import math

from google.protobuf.descriptor import FieldDescriptor

INTEGERS = [0, 1, -1, 2**31 - 1, -(2**31), 2**32, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
INTEGERS += [7 * 10**15, 1_800_000_000 * 10**6, 1_800_000_000 * 10**9]
FLOATS = [0.0, -1.0, 1e-320, 9e14, -9e14, 1e308, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    " ",
    "\0",
    "a" * 300,
    "%s{0}$1'\"\\",
    "\u202e😀İ",
    "9" * 5000,
    "²",
    "/gpu:0/stream:all",
]
TOKENS = [
    b"[" * 2000,
    b'{"a":' * 2000,
    b"a {" * 2000,
    b"\xff" * 10,
    b"1e999",
    b'"',
    b"\n",
    b",",
    b"-",
]


def spoil_bytes(random, content):
    data = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 8])):
        at, size = random.randrange(len(data) + 1), random.choice([1, 4, 64])
        match random.randrange(5):
            case 0:
                data[at : at + size] = random.randbytes(size)
            case 1:
                del data[at : at + size]
            case 2:
                del data[at:]
            case 3:
                data[at:at] = data[max(at - size, 0) : at] * random.choice([1, 300])
            case 4:
                data[at:at] = random.choice([*TOKENS, *(text.encode() for text in TEXTS)])
    return bytes(data)


def spoil_json(random, document):
    copy = json.loads(json.dumps(document))
    places, pending = [], [copy]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    odd = [*INTEGERS, 10**400, *FLOATS, *TEXTS, "\ud800", None, True, [], {}, [[1]]]
    for node, key in random.sample(places, random.choice([1, 1, 3])):
        node[key] = random.choice(odd)
    return json.dumps(copy).encode()


def spoil_message(random, message):
    """A copy with a few fields, at any depth, cleared, doubled or set to extremes."""
    copy = type(message).FromString(message.SerializeToString())
    for _ in range(random.choice([1, 2, 6])):
        _spoil_field(random, copy)
    return copy


def _spoil_field(random, message):
    filled = [field for field, _ in message.ListFields() if field.message_type]
    field = random.choice(filled if filled and random.random() < 0.7 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if random.random() < 0.05 or (field.message_type and field.message_type.GetOptions().map_entry):
        message.ClearField(field.name)
    elif field.message_type and not field.is_repeated:
        _spoil_field(random, value)
    elif field.message_type and (not value or random.random() < 0.1):
        value.add().MergeFrom(random.choice(value))
    elif field.message_type:
        _spoil_field(random, random.choice(value))
    else:
        _set_extreme(random, message, field)


def _set_extreme(random, message, field):
    choices = {
        FieldDescriptor.TYPE_STRING: TEXTS,
        FieldDescriptor.TYPE_BYTES: [b"", *TOKENS],
        FieldDescriptor.TYPE_DOUBLE: FLOATS,
        FieldDescriptor.TYPE_FLOAT: FLOATS,
        FieldDescriptor.TYPE_BOOL: [True, False],
    }.get(field.type, [*INTEGERS, random.randrange(30)])
    for value in random.sample(choices, len(choices)):
        try:
            if field.is_repeated:
                getattr(message, field.name).append(value)
            else:
                setattr(message, field.name, value)
            return
        except ValueError:
            continue
