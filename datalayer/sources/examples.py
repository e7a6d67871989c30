"""Reads tf.train.Example in any legal encoding, with the protobuf library and no TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from datalayer.base.errors import DataError, suggest
from datalayer.sources.reader import Column, needs_tokenizer, not_int32
from datalayer.tokenizers.ragged import Ids, Texts

# Field 2 of the outer message belongs to SequenceExample, and is here to tell the two apart.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Ints" oneof_index: 0 } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: 3 type: TYPE_MESSAGE type_name: "FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


def parse_examples(
    payloads: Sequence[bytes],
    names: Sequence[str],
    tokenized: Sequence[bool],
    place: Callable[[int], str],
) -> list[Column]:
    """A column for each of the features `names`. `place` says where a payload came from."""
    values: list[list[Any]] = [[] for _ in names]
    for number, payload in enumerate(payloads):
        try:
            example = _Example.FromString(payload)
        except message.DecodeError as error:
            raise DataError(
                f"{place(number)}: this is not a tf.train.Example (it starts {payload[:24]!r}). "
                "Write the data as Examples, or as text or a table."
            ) from error
        for name, text, found in zip(names, tokenized, values, strict=True):
            found.append(_value(example, name, text, place, number))
    return [_column(found, name, place) for name, found in zip(names, values, strict=True)]


def _value(
    example: Any, name: str, text: bool, place: Callable[[int], str], number: int
) -> bytes | list[int]:
    features = example.features.feature
    if name not in features:
        raise _missing(example, name, place(number))
    feature = features[name]
    kind = feature.WhichOneof("kind")
    if kind == "float_list":
        raise DataError(
            f"{place(number)}: {name!r} holds floats ({feature.float_list.value[:3]}), not ids or "
            f"text. Name another feature with source= or target=: there are {sorted(features)}."
        )
    if kind != "bytes_list":
        return feature.int64_list.value[:]
    strings = feature.bytes_list.value
    if len(strings) > 1:
        raise DataError(
            f"{place(number)}: {name!r} holds {len(strings)} strings, but an example has one text "
            "for each side. Join them, or write an example for each."
        )
    string = strings[0] if strings else b""
    try:
        decoded = string.decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{place(number)}: {name!r} holds bytes that are not UTF-8 text "
            f"({string[error.start : error.start + 8]!r}). Store UTF-8, or an int64_list of ids."
        ) from error
    if not text:
        raise needs_tokenizer(place(number), name, decoded)
    return string


def _missing(example: Any, name: str, place: str) -> DataError:
    present = sorted(example.features.feature)
    if example.feature_lists:
        return DataError(
            f"{place}: this is a tf.train.SequenceExample (or another message), not an Example, "
            f"and its context has no {name!r}, only {present}. Feature lists are not read: write "
            "each sequence as an int64_list of an Example."
        )
    if not present:
        return DataError(
            f"{place}: there is no feature {name!r}, nor any other, so the record is empty or is "
            "not a tf.train.Example. Write the data as Examples, or as text or a table."
        )
    return DataError(
        f"{place}: there is no feature {name!r}, only {present}.{suggest(name, present)} Name "
        "the features with source= and target=, or pass target=None for one side."
    )


def _column(values: list[Any], name: str, place: Callable[[int], str]) -> Column:
    if any(isinstance(value, bytes) for value in values):
        for number, value in enumerate(values):
            if value and not isinstance(value, bytes):
                raise DataError(
                    f"{place(number)}: {name!r} holds ids here and text in other records. Store "
                    "one kind in a feature."
                )
        return Texts.of([value or b"" for value in values])
    try:
        return Ids.of(values)
    except OverflowError:
        wide = ((n, i) for n, ids in enumerate(values) for i in ids if not -(2**31) <= i < 2**31)
        number, value = next(wide)
        raise not_int32(place(number), value, name) from None
