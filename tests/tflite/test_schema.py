"""Our tables of the schema say what LiteRT's generated classes say."""

import re

import pytest
from ai_edge_litert import schema_py_generated as generated

from qcompiler.tflite import schema
from qcompiler.tflite.options import ALL_OPTIONS, stored_as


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
    kinds = {"i": "Int32", "q": "Int64", "b": "Int8", "f": "Float32", "?": "Bool"}
    for table in ALL_OPTIONS.values():
        union = generated.BuiltinOptions2 if table.second_union else generated.BuiltinOptions
        assert getattr(union, table.name) == table.member
        for name, slot, kind, default in table.fields:
            python_type, code = stored_as(kind)
            is_number = python_type in (int, float, bool) or code == "b"
            written, *rest = slot_of(table.name, name)
            assert rest == [slot, default or 0]
            assert written.replace("Ui", "I") == (kinds[code] if is_number else "UOffsetTRelative")


def test_no_option_is_left_out():
    """Each table of the schema is declared with all its fields, or has none."""
    declared = {table.name: len(table.fields) for table in ALL_OPTIONS.values()}
    declared["StableHLOCompositeOptions"] += 1  # Its attributes have only one format.
    for name in members(generated.BuiltinOptions)[1:] + members(generated.BuiltinOptions2)[1:]:
        assert len(vars(getattr(generated, f"{name}T")())) == declared.get(name, 0), name
