"""platform_samples.py FOLDER: models for other_platform.py, each with the picture that it gives on this machine."""

import json
import os
import shutil
import sys
from pathlib import Path

import flow_miniatures
import numpy as np
import wan_miniatures
from release_pictures import FOLDER as RELEASE

import sdrt

SMALL = {"prompt": "a red kite", "width": 32, "height": 32, "steps": 2, "cfg_scale": 1}
os.environ["SDRT_CPU_BF16"] = "off"
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)

sdrt.convert("google/ddpm-cifar10-32", folder / "ddpm.gguf", "f16")
settings = {"ddpm": {"steps": 4}}
for family in ("sd1", "sd2", "sdxl"):
    shutil.copy(RELEASE / f"{family}.gguf", folder)
    settings[family] = SMALL
for family in (*flow_miniatures.CFG, "wan"):
    pipeline = wan_miniatures.build("t2v") if family == "wan" else flow_miniatures.build(family)
    pipeline.save_pretrained(str(folder / "saved"))
    sdrt.convert(folder / "saved", folder / f"{family}.gguf")
    shutil.rmtree(folder / "saved")
    settings[family] = SMALL | ({"video_frames": 5} if family == "wan" else {})

for name, asked in settings.items():
    [picture] = sdrt.load(folder / f"{name}.gguf", "cpu").generate(**asked)
    np.save(folder / f"{name}.npy", np.asarray(picture))
(folder / "settings.json").write_text(json.dumps(settings))
