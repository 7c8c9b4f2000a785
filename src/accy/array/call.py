"""A compiled function at known lengths: how operands reach it, and how its results become Arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any

import numpy as np

from accy.array.core import Array, Form, require_fit
from accy.backends.device import Device, Storage
from accy.backends.host import HostMemory

if TYPE_CHECKING:
    from accy.array.dispatch import Variant

Run = Callable[[Sequence[Any]], Any]

_MOST_SCALARS = 4096
"""How many Python scalars on a device are remembered before starting afresh."""
_LEAST_LENT = 2**16
"""Copying fewer bytes than this is quicker than finding their address."""
_UNSHARED = 2
"""What `sys.getrefcount` gives for an item that only its list holds."""
_WARM = 2
"""A call that has run this often is likely to run again, and worth a native path."""

_scalars: dict[tuple[Any, ...], Storage] = {}


def _is_lent(nbytes: Any, device: Device) -> bool:
    """Whether a NumPy argument is worth reading where it lies, for the length of the call."""
    return nbytes >= _LEAST_LENT and isinstance(device, HostMemory)


def _upload(x: Any, device: Device) -> Storage:
    if isinstance(x, np.ndarray):
        lends = _is_lent(x.nbytes, device) and x.flags.c_contiguous and x.flags.aligned
        return device.borrow(x.ctypes.data, x) if lends else device.upload(x)
    key = (x or repr(x), type(x), device)  # The two zeros are equal, but their text differs.
    storage = _scalars.get(key)
    if storage is None:
        if len(_scalars) >= _MOST_SCALARS:
            _scalars.clear()
        storage = _scalars[key] = device.upload(np.asarray(x))
    return storage


class Call:
    """A Variant with its lengths filled in. `operands` and `results` are the Forms on either side of it."""

    __slots__ = (
        "_direct",
        "_direct_if_dense",
        "_donated",
        "_lent",
        "_native",
        "_operands",
        "_results",
        "_runs",
        "_symbols",
        "variant",
    )

    def __init__(
        self, variant: Variant, symbols: tuple[int, ...], operands: Sequence[Form], results: tuple[Form, ...]
    ) -> None:
        self.variant, self._symbols, self._operands, self._results = variant, symbols, operands, results
        self._donated = [(at, operands[at].but(place="donated")) for at in variant.donated]
        self._lent = [
            at
            for at, x in enumerate(operands)
            if x.place == "host" and _is_lent(x.type.nbytes, variant.device)
        ]
        self._runs = 0
        self._native: Run | None = None
        self._direct = self._direct_if_dense = False
        """Whether the native path takes the operands as they are, and not only their Storages; and whether it
        does so if the NumPy arrays among them are dense."""

    def run(self, operands: Sequence[Any]) -> Any:
        """The result for Arrays, NumPy arrays and Python scalars that have the Forms of the operands."""
        variant, native = self.variant, self._native
        for position, dtype in variant.narrowed:
            require_fit(operands[position], dtype)
        if native and self._direct:
            return native(operands)
        storages = [x._data if type(x) is Array else _upload(x, variant.device) for x in operands]
        for position, gone in self._donated:
            if type(x := operands[position]) is Array:
                x._form, x._data = gone, None
            if getrefcount(storages[position]) > _UNSHARED or storages[position].borrowed:
                storages[position] = variant.device.copy(storages[position].address, gone.type.nbytes)  # type: ignore[arg-type]
        if native:
            return native(storages)
        results = variant.executable(storages + variant.closure, self._symbols)
        for position in self._lent:  # A result must not show later writes to a NumPy argument.
            for at, result in enumerate(results):
                if result is storages[position]:
                    results[at] = variant.device.copy(result.address, operands[position].nbytes)
        self._runs += 1
        if self._runs == _WARM:
            self._go_native()
        if variant.single:
            return Array(self._results[0], results[0])
        return variant.structure.unflatten(map(Array, self._results, results))

    def settled(self) -> Run | None:
        """The quickest equivalent of `run` for operands that an outliner found, once the call is warm."""
        if self._runs < _WARM:
            return None
        return self._native if self._direct_if_dense and not self.variant.narrowed else self.run

    def _go_native(self) -> None:
        from accy.array import shortcut

        variant, prepare = self.variant, getattr(self.variant.executable, "native", None)
        native = prepare and prepare(self._symbols)
        if not native or set(self._lent) & set(native.results):
            return
        # On the host, Python scalars and NumPy arrays are read from memory that is ours only for the call.
        self._direct_if_dense = not self._donated and all(
            x.place is variant.device or (isinstance(variant.device, HostMemory) and at not in native.results)
            for at, x in enumerate(self._operands)
        )
        self._direct = self._direct_if_dense and all(x.place != "host" for x in self._operands)
        self._native = shortcut.launcher(native, variant.closure, self._results, variant.assemble)
