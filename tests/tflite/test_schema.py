"""Our tables of the schema say what LiteRT's generated classes say."""

import re

import pytest
from ai_edge_litert import schema_py_generated as generated

from qcompiler.tflite import schema
from qcompiler.tflite.options import OPTIONS, Enum


def members(enum):
    numbers = {name: number for name, number in vars(enum).items() if not name.startswith("_")}
    return tuple(sorted(numbers, key=numbers.get))


def slot_of(table, field):
    """Return how the generated code writes a field: its kind, slot and default."""

    class Spy:
        def __getattr__(self, method):
            kind = re.fullmatch(r"Prepend(\w+)Slot", method)[1]
            return lambda slot, _, default: written.extend((kind, slot, default))

    written = []
    getattr(generated, f"{table}Add{field.title().replace('_', '')}")(Spy(), 0)
    return tuple(written)


def test_enums():
    assert members(generated.BuiltinOperator) == schema.OPERATORS
    assert members(generated.TensorType) == schema.TENSOR_TYPES
    details = members(generated.QuantizationDetails)
    assert details[schema.BLOCKWISE :] == ("BlockwiseQuantization", "MultiAxisQuantization")
    assert len(details) - 1 == schema.MULTI_AXIS
    assert set(schema.RUNTIME_TYPES) == {"UNKNOWN", *schema.TENSOR_TYPES}


@pytest.mark.parametrize("name", [name for name in vars(schema) if name.endswith("Slot")])
def test_slots(name):
    ours = {field: slot for field, slot in vars(getattr(schema, name)).items() if field.isupper()}
    assert ours == {field: slot_of(name.removesuffix("Slot"), field)[1] for field in ours}


def test_options():
    kinds = {int: "Int32", float: "Float32", bool: "Bool"}
    for table in OPTIONS.values():
        union = generated.BuiltinOptions2 if table.second_union else generated.BuiltinOptions
        assert getattr(union, table.name) == table.member
        for name, slot, kind, default in table.fields:
            stored_as = "Int8" if isinstance(kind, Enum) else kinds.get(kind, "UOffsetTRelative")
            assert slot_of(table.name, name) == (stored_as, slot, default)
