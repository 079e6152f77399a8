from pydantic import BaseModel

from autostage.runtime.user_code.plain_numbers import numbers_in


class Options(BaseModel):
    rate: float = 0.25


class Proxy:
    __slots__ = ()

    def __getattr__(self, name):
        raise RuntimeError("not connected")


def test_objects_that_raise_for_any_attribute_are_passed_over():
    options, proxy = Options(), Proxy()
    assert 0.25 in {number.value for number in numbers_in([lambda: (options, proxy)])}
