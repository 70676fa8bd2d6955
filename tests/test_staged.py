"""A denoiser's three stages, compiled apart, give the result of the whole call."""

import math

import numpy as np
import pytest
from helpers import drawer, error

import sdrt
from sdrt.nets.flux import Flux
from sdrt.nets.moss import Moss
from sdrt.nets.pixel_unet import PixelUNet
from sdrt.nets.text_unet import TextUNet
from sdrt.nets.z_image import ZImage

TRANSFORMER = {"width": 32, "inner": 48, "head_size": 16, "text_width": 24, "channels": 16}
FLUX = TRANSFORMER | {"double_layers": 1, "single_layers": 1, "pooled_width": 8}
UNET = {"block_out_channels": [16, 32], "layers_per_block": 1, "norm_num_groups": 8}
SIGMA = np.float32([0.6])
TIMESTEP = np.float32([600])


def flux1(draw):
    network = Flux(FLUX | {"axes_dims_rope": [4, 6, 6]})
    return network, (draw(4, 6, 8), SIGMA, [draw(5, 32), draw(1, 32), draw(1, 32)])


def flux2(draw):
    network = Flux(FLUX | {"version": 2, "guided": False, "axes_dims_rope": [4, 4, 4, 4]})
    return network, (draw(16, 3, 4), SIGMA, [draw(5, 32)])


def moss(draw):
    network = Moss(TRANSFORMER | {"layers": 2, "text_layers": 1})
    return network, (draw(16, 3, 4), SIGMA, draw(5, 32))


def moss_skipping_a_block(draw):
    network, arguments = moss(draw)
    return network, (*arguments, 1)


def z_image(draw):
    sizes = {"layers": 1, "refiner_layers": 1, "time_width": 16, "time_inner": 16, "axes_dims": [4, 6, 6]}
    return ZImage(TRANSFORMER | sizes), (draw(4, 6, 8), SIGMA, draw(32, 32))


def text_unet(draw):
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    network = TextUNet(UNET | blocks | {"cross_attention_dim": 24, "attention_head_dim": 2})
    return network, (draw(2, 4, 7, 10), TIMESTEP, {"context": draw(2, 5, 24)})


def pixel_unet(draw):
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return PixelUNet(UNET | blocks), (draw(1, 3, 8, 8), TIMESTEP)


def with_random_weights(make):
    """Return a small network, and arguments for it."""
    draw = drawer(make.__name__)
    network, arguments = make(draw)
    weights = {}
    for name, weight in network.named_weights().items():
        weights[name] = draw(*weight.shape) / math.sqrt(math.prod(weight.shape[1:]))
    return network.load(weights), arguments


def on_cpu(function):
    return sdrt.jit(function, device="cpu")


@pytest.mark.parametrize("make", [flux1, flux2, moss, moss_skipping_a_block, z_image, text_unet, pixel_unet])
def test_stages_compiled_apart_give_the_result_of_the_whole(make):
    network, arguments = with_random_weights(make)
    before = on_cpu(network.embed)(*arguments)
    after = on_cpu(network.run_blocks)(before)
    result = on_cpu(network.finish)(after)
    assert error(result, on_cpu(network)(*arguments)) < 1e-5

    # What lets a caller skip the blocks: they change `x` alone, and keep its shape.
    assert error(after.x, before.x) > 0.01
    assert np.array_equal(on_cpu(network.finish)(before._replace(x=after.x)), result)


@pytest.mark.parametrize("make", [text_unet, pixel_unet])
def test_a_unets_skip_connections_can_be_changed_between_its_halves(make):
    network, arguments = with_random_weights(make)
    embedded = on_cpu(network.embed)(*arguments)
    want = on_cpu(network.run_blocks)(embedded).x
    middle = on_cpu(network.run_down)(embedded)
    run_up = on_cpu(network.run_up)
    assert error(run_up(middle).x, want) < 1e-5

    doubled = tuple(2 * np.asarray(skip) for skip in middle.skips)
    assert error(run_up(middle._replace(skips=doubled)).x, want) > 0.01
