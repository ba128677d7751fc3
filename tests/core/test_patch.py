import itertools

import pytest

from trainprobe.core.patch import intercept


def adding(letter):
    return lambda call, *args: call(*args) + letter


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_interceptors_leave_in_any_order(order):
    class Base:
        def step(self):
            return ""

    class Child(Base):
        pass

    original = Base.step
    undo = {letter: intercept(Base if letter == "b" else Child, "step", adding(letter)) for letter in "abc"}
    for letter in order:
        assert sorted(Child().step()) == sorted(undo)
        undo.pop(letter)()
    assert Base.step is original
    assert "step" not in vars(Child)


def test_another_librarys_later_patch_stays():
    class Owner:
        def step(self):
            return ""

    undo = intercept(Owner, "step", adding("a"))
    ours = Owner.step
    Owner.step = lambda self: ours(self) + "x"
    undo()
    assert Owner().step() == "x"
