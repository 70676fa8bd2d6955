"""Full-size models on cards that are not here: each kernel must have a variant that compiles and fits. Too slow for CI.

python tests/other_cards.py [sm_86 gfx1100 ...]
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import standin

import sdrt
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.kernels import tuner
from sdrt.kernels.gpu import blaslt, cudnn
from sdrt.kernels.match import DeviceInfo
from sdrt.weights import catalogue

CARDS = {  # multiprocessors, and shared memory
    "sm_80": (108, 166912),
    "sm_86": (82, 101376),
    "sm_89": (128, 101376),
    "sm_90": (132, 232448),
    "sm_120": (170, 101376),
    "gfx1100": (48, 65536),
    "gfx1201": (32, 65536),
    "gfx942": (304, 65536),
}
MODELS = [
    *(("flux1-dev", kind) for kind in ("bf16", "int8", "fp8", "q4_K")),
    ("flux2-klein-4b", "q8_0"),
    *((name, None) for name in ("moss-image", "z-image-turbo", "sd-1.5", "sdxl")),
]


def autotuners_of(name, kind, device):
    """Plan a random model, and return the autotuners of its kernels."""
    with mock.patch.object(tuner.Autotuner, "__init__", autospec=True, side_effect=tuner.Autotuner.__init__) as made:
        sdrt.Pipeline(random_checkpoint(catalogue.find_card(name), kind), device).plan("a red kite")
    return [call.args[0] for call in made.call_args_list]


def has_a_variant(autotuner):
    """On AMD's cards, the default must also spill no registers."""
    try:
        launches = autotuner.default_launches()
    except sdrt.KernelError:
        print(f"nothing fits {autotuner.description}", flush=True)
        return False
    spilled = tuner.spilled_registers(launches)
    if spilled:
        print(f"{spilled} registers spill in {autotuner.description}", flush=True)
    return not spilled


blaslt.available = cudnn.available = lambda device: False
with tempfile.TemporaryDirectory() as folder:
    card = standin.open_device(Path(folder))
    failures = 0
    card.allocator.free_and_total = lambda: (80 << 30, 80 << 30)
    for architecture in sys.argv[1:] or CARDS:
        vendor = "rocm" if "gfx" in architecture else "cuda"
        card.info = DeviceInfo(vendor, architecture, *CARDS[architecture])
        distinct = {}
        for name, kind in MODELS:
            for autotuner in autotuners_of(name, kind, card):
                variants = tuple(candidate.name for candidate in autotuner.candidates)
                distinct[autotuner.description, variants] = autotuner
        fitting = sum(map(has_a_variant, distinct.values()))
        print(f"{architecture}: {fitting} of {len(distinct)} shapes fit", flush=True)
        failures += len(distinct) - fitting
sys.exit(bool(failures))
