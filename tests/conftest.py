import functools
import gc
import os
import types

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # workers share the cores; this must precede OpenMP's loading
os.environ["SDRT_CPU_BF16"] = "off"  # so that every processor gives the same results; test_tiles.py turns it on
os.environ["XDG_CONFIG_HOME"] = os.devnull  # so that no model folders are configured

import pytest
import rpc_server
import standin as standin_card

import sdrt
from sdrt.kernels import compiling, registry


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through all of PyTorch and diffusers


@pytest.fixture(scope="session")
def standin_device(tmp_path_factory):
    return standin_card.open_device(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def standin(standin_device, monkeypatch):
    from standin.interpreter import compile_for_interpreter

    monkeypatch.setattr(compiling, "compile_for", compile_for_interpreter)
    monkeypatch.setenv("SDRT_TUNE", "0")
    for library in ("blaslt", "cudnn", "hopper"):
        monkeypatch.setattr(f"sdrt.kernels.gpu.{library}.available", lambda _: False)
    yield standin_device
    standin_device.library.standin_refuse(-1)


@pytest.fixture
def cuda(tmp_path_factory, monkeypatch):
    if not any(each.kind == "cuda" for each in sdrt.devices()):
        pytest.skip("needs a CUDA card")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))  # for the tuner
    return sdrt.device("cuda:0")


@pytest.fixture
def vulkan():
    if not any(each.kind == "vulkan" for each in sdrt.devices()):
        pytest.skip("needs a Vulkan device")
    return sdrt.device("vulkan:0")


@pytest.fixture(scope="session")
def rpc():
    with rpc_server.running() as (_, name):
        yield (device := sdrt.device(name))
        gc.collect()
        device.make_room(0, {}, 0, 0, 0)  # ggml aborts if it frees a buffer of a server that is gone


@pytest.fixture
def cpu():
    device = sdrt.device("cpu")
    threads = device.info.processors
    yield device
    device.set_threads(threads)


@pytest.fixture(params=["standin", "cuda"])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "standin", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def forget_test_kernels():
    yield
    for kernel in list(registry._registry.kernels.values()):
        if not registry.is_built_in(kernel.prepare):
            kernel.unregister()


@pytest.fixture(scope="session")
def tiny_ddpm(tmp_path_factory):
    from miniatures import save_tiny_ddpm

    return save_tiny_ddpm(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def sd(tmp_path_factory):
    """sd(family, ...) gives a miniature: its diffusers `pipeline`, its `folder` and its `reference` picture."""
    import sd_miniatures

    made = {}

    def get(family, **options):
        if (key := repr((family, options))) not in made:
            pipeline, folder = sd_miniatures.build(family, **options), tmp_path_factory.mktemp(family)
            pipeline.save_pretrained(folder)
            reference = functools.cache(lambda: sd_miniatures.picture(pipeline))
            made[key] = types.SimpleNamespace(pipeline=pipeline, folder=folder, reference=reference)
        return made[key]

    return get


@pytest.fixture(scope="session")
def flow(tmp_path_factory):
    """As `sd`, for the transformer families. `ours` makes sdrt's picture, and `networks` gives sdrt's."""
    import flow_miniatures as mini

    @functools.cache
    def get(family, attentive=False, **options):
        pipeline, folder = mini.build(family, **options), tmp_path_factory.mktemp(family)
        (mini.attentive(pipeline) if attentive else pipeline).save_pretrained(str(folder))

        def ours(prompt=mini.PROMPT, model=folder, load=None, **settings):
            loaded = sdrt.load(model, **{"device": "cpu", **(load or {})})
            return loaded.generate(prompt, **{**mini.SETTINGS, "cfg_scale": mini.CFG[family], **settings})[0]

        reference = functools.cache(lambda: mini.picture(family, pipeline))
        networks = lambda: sdrt.load(folder, "cpu").loaded.model.networks
        return types.SimpleNamespace(
            pipeline=pipeline, folder=folder, reference=reference, ours=ours, networks=networks
        )

    return get


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """As `flow`, for Wan's variants. `ours` and `reference` give the variant's key frames too."""
    import wan_miniatures as mini

    @functools.cache
    def get(variant):
        pipeline, folder = mini.build(variant), tmp_path_factory.mktemp("wan")
        pipeline.save_pretrained(folder)
        key_frames = mini.KEY_FRAMES.get(variant, {})

        def ours(prompt=mini.PROMPT, model=folder, load=None, **settings):
            loaded = sdrt.load(model, **{"device": "cpu", **(load or {})})
            return loaded.generate(prompt, **mini.SETTINGS | key_frames | settings)[0]

        reference = functools.cache(lambda **changes: mini.clip(pipeline, **key_frames | changes))
        return types.SimpleNamespace(pipeline=pipeline, folder=folder, reference=reference, ours=ours)

    return get
