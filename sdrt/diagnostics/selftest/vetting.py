"""On a card that sdrt has never run on, each of its kernels is checked before its first use."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator

import sdrt
from sdrt.atomic import written_atomically
from sdrt.diagnostics.selftest import NotUsedError, cases, check
from sdrt.diagnostics.selftest.case import Case
from sdrt.diagnostics.selftest.deriving import check_deriving
from sdrt.errors import KernelError, SdrtError
from sdrt.kernels import winners
from sdrt.kernels.registry import Kernel, is_built_in
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.loader import DERIVE_WEIGHT

_PASSED = "passed"
_verdicts: dict[tuple[Device, Kernel | str], bool] = {}
_log = logging.getLogger("sdrt")


def is_sound(device: Device, kernel: Kernel | str) -> bool:
    """Say whether a kernel gives right results on a device, checking it once.

    Only its first variant that can run is checked here. The autotuner compares the others with it.
    The weight loader's kernel is in no graph, and is given by its name.
    """
    if isinstance(kernel, Kernel) and not is_built_in(kernel.prepare):
        return True
    key = (device, kernel)
    if key not in _verdicts:
        _verdicts[key] = True  # so that its cases use it
        try:
            _verdicts[key] = _passes(device, kernel)
        except BaseException:
            del _verdicts[key]
            raise
    return _verdicts[key]


def _passes(device: Device, kernel: Kernel | str) -> bool:
    """Run a kernel's cases, unless a pass is remembered on disk."""
    name, full_name = (kernel, kernel) if isinstance(kernel, str) else (kernel.name, kernel.full_name)
    facts = (sdrt.__version__, device.description, device.info, full_name)
    record = winners.folder() / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        if record.read_text() == _PASSED:
            return True

    _log.info("checking %s on %s, once", name, device.description)
    for label, fault in _faults(device, name):
        _log.warning("%s is not used on %s: in the case %r, %s", name, device.description, label, fault)
        return False
    with contextlib.suppress(SdrtError), written_atomically(record) as partial:
        partial.write_text(_PASSED)
    return True


def _faults(device: Device, name: str) -> Iterator[tuple[str, str]]:
    """Yield each case that a kernel fails, and how."""
    if name == DERIVE_WEIGHT:
        failures = (outcome for outcome in check_deriving(device) if outcome.failed)
        yield from ((outcome.variant, f"its error is {outcome.error:.1e}") for outcome in failures)
        return
    for label, case in cases.GPU.items():
        if name.split(".")[1] in (case.subject, case.partner) and (fault := _fault(case, device)):
            yield label, fault


def _fault(case: Case, device: Device) -> str | None:
    """Say what is wrong with the first variant that can run a case, or return None."""
    try:
        for outcome in check(case, device, "bf16", alone=True):
            if outcome.result is not None:
                return f"its error is {outcome.error:.1e}" if outcome.failed else None
    except NotUsedError:
        return None
    except KernelError as error:
        return str(error)
    return "none of its variants can run"
