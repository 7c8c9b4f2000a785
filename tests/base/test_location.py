"""Which line an operation is tied to."""

from accy.base.location import here, inheriting


def test_a_context_manager_used_as_a_decorator_is_not_the_user():
    assert inheriting(None)(here)().file == __file__
