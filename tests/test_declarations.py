"""Every front end takes its settings from the one table."""

import inspect
import json
import pydoc
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import settings_table
from release_pictures import model_file

import sdrt
from sdrt.declarations.parts import PARTS
from sdrt.declarations.settings import SETTINGS
from sdrt.families.base import Family


def test_the_docs_table_is_the_declarations():
    for page, text in settings_table.pages_as_declared():
        assert page.read_text("utf-8") == text, "run tests/settings_table.py"


def test_every_member_of_a_family_is_documented():
    page = (settings_table.DOCS / "extending.md").read_text("utf-8")
    members = {name for name in [*vars(Family), *Family.__annotations__] if not name.startswith("_")}
    assert not {name for name in [*members, *sdrt.extend.__all__] if not re.search(rf"`[\w.]*\b{name}\b", page)}


def test_help_shows_typed_keywords():
    for method in (sdrt.Pipeline.generate, sdrt.Pipeline.stream, sdrt.Pipeline.plan):
        parameters = inspect.signature(method).parameters
        assert parameters.keys() > {*SETTINGS, "init_img", "loras", "callback"}
        assert (parameters["steps"].annotation, parameters["steps"].default) == (int | None, None)
        assert (parameters["seed"].annotation, parameters["seed"].default) == (int | None, 42)
    text = pydoc.render_doc(sdrt.Pipeline.generate, renderer=pydoc.plaintext)
    assert "hires_scale: float = 2.0" in text and "steps: denoising steps" in text
    assert inspect.signature(sdrt.load).parameters.keys() > {*PARTS, "refiner", "max_vram"}


_ADDITIONS = {
    "declarations/settings/finishing.py": (
        "    hires: bool",
        '    tint: float = declare(0.0, "a test", limits=(0, 1), optional=True, a1111_label="Tint")\n    hires: bool',
    ),
    "sampling/solvers.py": ("SOLVERS = {", 'SOLVERS = {\n    "mine": Solver(single_step.euler),'),
}
_USE_THEM = """
import sys, sdrt
from fastapi.testclient import TestClient
from sdrt.cli import main
from sdrt.server import app, library, monitoring, orders, service

model, small = sys.argv[1], ["--steps", "1", "-W", "16", "-H", "16", "--sampling-method", "mine"]
main(["generate", "-m", model, *small, "--tint", "0.5", "-o", "a.png"])
main(["inspect", "a.png"])
open("p.csv", "w").write("prompt,tint\\na,0.25")
main(["batch", "p.csv", "-m", model, "-o", "out", *small])
models, limits = library.Library(model, {}, {}), service.Limits(1, 64, 1, 1, 1)
served = service.Service(models, [orders.Worker(models)], orders.Start(), limits, monitoring.Monitor())
client = TestClient(app.make_app(served, None, ["testserver"], []))
body = {"steps": 1, "width": 16, "height": 16, "tint": 0.75, "sampler_name": "mine"}
print(client.post("/sdapi/v1/txt2img", json=body).json()["info"])
"""


@pytest.mark.slow
def test_a_setting_and_a_solver_each_take_one_file(tmp_path):
    package = Path(sdrt.__file__).parent
    shutil.copytree(package, tmp_path / "sdrt", ignore=shutil.ignore_patterns("_native"))
    (tmp_path / "sdrt/_native").symlink_to(package / "_native")
    for name, (old, new) in _ADDITIONS.items():
        (tmp_path / "sdrt" / name).write_text((package / name).read_text().replace(old, new))
    # An editable install may put its own finder before the working folder.
    start = "import sys; sys.meta_path[:] = [x for x in sys.meta_path if 'editable' not in type(x).__module__]"
    command = [sys.executable, "-c", start + _USE_THEM, model_file("sd1")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    _, inspected, _, info = result.stdout.splitlines()
    assert shlex.split(inspected)[-2:] == ["--tint", "0.5"] and "--sampling-method mine" in inspected
    assert '"tint": 0.25' in (tmp_path / "out/manifest.jsonl").read_text()
    assert "Sampler: mine" in json.loads(info)["infotexts"][0] and "Tint: 0.75" in json.loads(info)["infotexts"][0]
