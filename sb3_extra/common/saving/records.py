"""Mark the classes whose instances a zip holds without pickle."""

from typing import TypeVar

Class = TypeVar("Class", bound=type)

RECORDS: set[type] = set()


def record(cls: Class) -> Class:
    """Declare that instances of a class of this package are nothing but their attributes.

    They are read back without calling ``__init__``, so a field that is added later needs a default on the class.
    """
    RECORDS.add(cls)
    return cls
