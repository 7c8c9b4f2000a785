"""The errors that accy raises for mistakes in a user's program. Each names the user's line."""

from typing import Any

from accy.base.location import CALLER, Location, here, users_line


class AccyError(Exception):
    """The base of accy's errors. Most are also the built-in error that NumPy would raise."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        location = location or here()
        super().__init__(message, users_line() if location == CALLER else location)

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.args[1]}"


class ShapeError(AccyError, ValueError):
    """Shapes or axes do not fit the operation."""


class DTypeError(AccyError, TypeError):
    """Element types do not fit the operation."""


class DeviceError(AccyError, RuntimeError):
    """A device is unknown, is missing its driver, or differs between operands."""


class TracingError(AccyError, TypeError):
    """Python asked for something that a traced function cannot give."""


class BoundsError(AccyError, IndexError):
    """An index lay outside its axis."""


class CheckError(AccyError, ValueError):
    """A condition that the program checks as it runs did not hold."""


class KernelError(AccyError):
    """A kernel breaks a rule of the kernel language."""


class LengthNeededError(KernelError):
    """A kernel needs at compile time the extent `length`, which is symbolic."""

    length: Any


class KernelBoundsError(KernelError, BoundsError):
    """The simulator saw an index outside its range."""


class RangeError(AccyError, OverflowError, ValueError):
    """A Python integer does not fit the dtype that it has to take."""


class DonationError(AccyError, RuntimeError):
    """An array was used after its memory had been donated."""


class AxisError(ShapeError, IndexError):
    """An array has no such axis."""


class NaNError(AccyError, FloatingPointError):
    """A result held a NaN within `debug_nans`."""


class IndexingError(AccyError, IndexError):
    """An index is of a kind or a shape that its array cannot take."""


class FileError(AccyError, ValueError):
    """A file is damaged, or does not hold what was asked for."""
