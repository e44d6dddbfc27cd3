import dataclasses
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from qcompiler.cli.commands import compile
from qcompiler.cli.startup import _deferred


@pytest.mark.skipif(not hasattr(dataclasses, "_create_fn"), reason="nothing is deferred")
@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_with_deferred_methods_acts_as_any_other(monkeypatch, slots):
    generated, generate = [], dataclasses._create_fn

    def noted(name, *source, **scope):
        generated.append(name)
        return generate(name, *source, **scope)

    monkeypatch.setattr(dataclasses, "_create_fn", partial(_deferred, noted))

    @dataclasses.dataclass(frozen=True, slots=slots)
    class Point:
        __module__ = "qcompiler.cli.startup"
        x: int
        tags: tuple = dataclasses.field(default_factory=tuple)

    class Named(Point):
        def __init__(self):
            super().__init__(3)

    assert generated == []
    assert Named().x == 3
    assert {Point(1), Point(x=1), Point(1, ("a",))} == {Point(1), Point(1, ("a",))}
    assert repr(Point(2)).endswith("Point(x=2, tags=())")
    with pytest.raises(dataclasses.FrozenInstanceError):
        Point(1).x = 2
    with pytest.raises(TypeError, match=r"Point\.__init__"):
        Point()
    assert sorted(generated) == ["__eq__", "__hash__", "__init__", "__repr__", "__setattr__"]


def test_a_terminal_is_told_the_pass_only_once_a_compile_is_long(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(compile, "time", SimpleNamespace(monotonic=iter([0, 1, 3]).__next__))
    with compile._progress() as show:
        show("tfl-fold")
        assert not capsys.readouterr().err
        show("qhpi-tile")
    assert "compiling: qhpi-tile" in capsys.readouterr().err
