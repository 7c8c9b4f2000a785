"""`accy catalog`: lists the families and their kernels, with dtypes, devices and schedules."""

from collections.abc import Collection
from typing import Annotated, Any

import typer

from accy.base import dtypes

_GROUPS = {"all": dtypes.ALL, "numbers": dtypes.NUMBERS, "floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}
_ROW = "{:<20} {:<25} {:<17} {:<9} {}"


def catalog(family: Annotated[str | None, typer.Argument(help="List only this family.")] = None) -> None:
    """List each family's kernels, and their schedules for a typical problem on this CPU and on an H100."""
    from accy.backends import get_device
    from accy.backends.cuda.architecture import H100
    from accy.catalog.lookup import built_in
    from accy.library import winners
    from accy.library.catalog import FAMILIES, choices

    families = [known for known in FAMILIES if family in (None, known.name)]
    if not families:
        names = ", ".join(known.name for known in FAMILIES)
        raise typer.BadParameter(f"there is no family {family!r}; choose from {names}")
    targets = {"cpu": get_device("cpu").target, "gpu": H100.target}
    print(_ROW.format("family", "kernel", "dtypes", "devices", "schedules"))
    for known in families:
        if not built_in(known):
            inherits = "general" in vars(known.query)
            print(
                _ROW.format(known.name, "as a batched product" if inherits else "none", "", "", "").rstrip()
            )
        for kernel in built_in(known):
            schedules = [
                f"{device}: {candidate.schedule}"
                for device, target in targets.items()
                for choice in (choices(kernel.example, [kernel], target) if kernel.example else ())
                for candidate in choice.candidates(target)
            ]
            unlisted = "by shape" if kernel in known.descriptors else "inlined"
            summary = f"{len(schedules)}:" if schedules else unlisted
            name, devices = f"{kernel.target} v{kernel.version}", ", ".join(kernel.devices)
            print(_ROW.format(known.name, name, _named(kernel.dtypes), devices, summary))
            print("".join(f"    {schedule}\n" for schedule in schedules), end="")
    print(f"\nTuned schedules: {len(winners.every())}, in {winners.folder()}")


def _named(allowed: Collection[Any]) -> str:
    rest, words = set(allowed), []
    for name, group in _GROUPS.items():
        if group <= rest:
            rest -= group
            words.append(name)
    return ", ".join(words + sorted(map(str, rest)))
