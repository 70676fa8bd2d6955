"""On a card that sdrt has never run on, each of its kernels is checked before its first use."""

import contextlib
import hashlib
import logging

import sdrt
from sdrt.atomic import written_atomically
from sdrt.diagnostics.selftest import NotUsedError, cases, check
from sdrt.diagnostics.selftest.case import Case
from sdrt.errors import KernelError, SdrtError
from sdrt.kernels.registry import Kernel, is_built_in
from sdrt.kernels.tuner import cache_folder
from sdrt.runtime.devices.device import Device

_PASSED = "passed"
_verdicts: dict[tuple[Device, Kernel], bool] = {}
_log = logging.getLogger("sdrt")


def is_sound(device: Device, kernel: Kernel) -> bool:
    """A pass is remembered on disk. The tuner holds a kernel's other ways against the one that is checked here."""
    if not is_built_in(kernel.prepare):
        return True
    if (key := (device, kernel)) not in _verdicts:
        _verdicts[key] = True  # so that its cases use it
        try:
            _verdicts[key] = _passes(device, kernel)
        except BaseException:
            del _verdicts[key]
            raise
    return _verdicts[key]


def _passes(device: Device, kernel: Kernel) -> bool:
    facts = sdrt.__version__, device.description, device.info, kernel.full_name
    record, name = cache_folder() / hashlib.sha256(repr(facts).encode()).hexdigest()[:32], kernel.name.split(".")[1]
    with contextlib.suppress(OSError, ValueError):
        if record.read_text() == _PASSED:
            return True
    _log.info("checking %s on %s, once", kernel.name, device.description)
    for label, case in cases.GPU.items():
        if name in (case.subject, case.partner) and (fault := _fault(case, device)):
            _log.warning("%s is not used on %s: in the case %r, %s", kernel.name, device.description, label, fault)
            return False
    with contextlib.suppress(SdrtError), written_atomically(record) as partial:
        partial.write_text(_PASSED)
    return True


def _fault(case: Case, device: Device) -> str | None:
    try:
        outcome = next((x for x in check(case, device, "bf16", alone=True) if x.result is not None), None)
    except NotUsedError:
        return None
    except KernelError as error:
        return str(error)
    if outcome is None:
        return "none of its ways can run"
    return f"its error is {outcome.error:.1e}" if outcome.failed else None
