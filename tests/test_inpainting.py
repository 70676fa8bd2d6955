"""How much of an input picture is kept: by its strength, and by its mask."""

import numpy as np
import pytest
import sd_miniatures as mini
from helpers import psnr, run_cli
from PIL import Image, ImageFilter, ImageOps
from release_pictures import model_file
from test_guidance import ours
from test_sd import repainted

import sdrt
from sdrt.pictures.masks import box_around, filled
from sdrt.sampling.levels import flow_levels, trained_levels
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.strength import steps_for_strength

LEVELS = {"flow": flow_levels(3), "trained": trained_levels(mini.BETAS)}
PHOTO = mini.photograph(0).resize((32, 24))


@pytest.fixture(scope="module")
def pipeline():
    return sdrt.load(model_file("sd1"), "cpu")


def inpainted(pipeline, mask, photo=PHOTO, **settings):
    [picture] = pipeline.generate(init_img=photo, mask=mask, steps=1, cfg_scale=1, strength=1, **settings)
    return np.asarray(picture, int)


def mask_with(box, value=255, size=PHOTO.size):
    mask = Image.new("L", size)
    mask.paste(value, box)
    return mask


@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize("name", ["discrete", "karras", "trailing", "flow", "lcm", "moss"])
def test_less_strength_starts_from_less_noise(name, kind):
    for count in (1, 2, 3, 4, 9, 10, 28):
        schedule = SCHEDULES[name](LEVELS[kind], count)
        runs = [steps_for_strength(schedule, LEVELS[kind], x / 100) for x in range(101)]
        starts = np.array([run[0].sigma for run in runs])
        assert runs[100] == schedule
        assert starts[0] == pytest.approx(LEVELS[kind].sigmas[0])
        assert starts[99] < starts[100]
        assert (np.diff(starts) >= -1e-12).all()
        assert (np.diff(starts[20::10]) > 0).all() or schedule[-1].sigma < 1.001 * starts[0]
        assert all(run[0].sigma > run[0].next_sigma for run in runs)


@pytest.mark.parametrize(("count", "strength", "kept"), [(4, 0.25, 2), (4, 0.5, 3), (8, 0.75, 7), (25, 0.75, 19)])
def test_whole_steps_are_those_of_stable_diffusion_cpp(count, strength, kept):
    schedule = SCHEDULES["flow"](LEVELS["flow"], count)
    assert steps_for_strength(schedule, LEVELS["flow"], strength) == schedule[-kept:]


@pytest.mark.parametrize(("count", "strength", "sigma"), [(1, 0.3, 0.3), (2, 0.75, 0.75), (4, 0.75, 0.875)])
def test_few_steps_start_in_proportion(count, strength, sigma):
    levels = flow_levels(1)
    first = steps_for_strength(SCHEDULES["flow"](levels, count), levels, strength)[0]
    assert first.sigma == pytest.approx(sigma, abs=1e-3)


@pytest.mark.parametrize("steps", [1, 4])
def test_the_picture_has_a_say_in_few_steps(steps):
    pipeline = sdrt.load(model_file("z-image"), "cpu")

    def say(strength):
        settings = {"width": 32, "height": 32, "steps": steps, "cfg_scale": 1, "strength": strength}
        first, second = (pipeline.generate(init_img=mini.photograph(i), **settings)[0] for i in range(2))
        return np.abs(np.asarray(first, int) - second).mean()

    assert say(0.3) > say(0.75) > say(1) == 0


@pytest.mark.parametrize("box", [(9, 0, 16, 24), (0, 11, 32, 12), (13, 13, 14, 14)])
def test_a_thin_stroke_is_painted_as_its_cells_are_and_nothing_else_changes(box, pipeline):
    cells = (box[0] // 8 * 8, box[1] // 8 * 8, -(-box[2] // 8) * 8, -(-box[3] // 8) * 8)
    inside = np.asarray(mask_with(box)) > 0
    got = inpainted(pipeline, mask_with(box))
    assert (got[~inside] == np.asarray(PHOTO)[~inside]).all()
    assert (got[inside] == inpainted(pipeline, mask_with(cells))[inside]).all()
    assert (got[inside] != np.asarray(PHOTO)[inside]).any()


def test_greys_blend(pipeline):
    ramp = np.tile(np.linspace(1, 255, 32).astype(np.uint8), (24, 1))
    share = ramp[..., None] / 255
    want = share * inpainted(pipeline, Image.new("L", PHOTO.size, 255)) + (1 - share) * np.asarray(PHOTO)
    assert np.abs(inpainted(pipeline, Image.fromarray(ramp)) - want).max() <= 1


def test_an_odd_size_is_kept_with_its_pixels_and_without_its_tags(pipeline, tmp_path):
    photo = PHOTO.resize((29, 21))
    photo.save(tmp_path / "in.png", exif=b"Exif\0\0private")
    mask = mask_with((20, 10, 29, 21), size=photo.size)
    [picture] = pipeline.generate(init_img=tmp_path / "in.png", mask=mask, steps=1, width=29, height=21)
    assert ((np.asarray(picture) != np.asarray(photo)).any(2) == (np.asarray(mask) > 0)).all()
    assert set(picture.info) == {"seed", "parameters", "sdrt"}
    assert "Size: 29x21" in picture.info["parameters"]


def test_a_mask_may_be_scaled_or_coloured(pipeline):
    want = inpainted(pipeline, mask_with((4, 6, 20, 18)))
    assert (inpainted(pipeline, mask_with((2, 3, 10, 9), size=(16, 12))) == want).all()
    red = Image.new("RGBA", (96, 72))
    red.paste("red", (12, 18, 60, 54))
    assert (inpainted(pipeline, red) == want).all()


def test_a_picture_may_be_wider_than_any_result(pipeline):
    panorama = Image.new("L", (20_000, 8))
    assert pipeline.generate(init_img=panorama, width=16, height=8, steps=1)[0].size == (16, 8)
    with pytest.raises(sdrt.SettingError, match="than the picture's own"):
        pipeline.generate(init_img=panorama)


def test_a_black_mask_keeps_everything_and_says_so(pipeline, caplog):
    assert (inpainted(pipeline, Image.new("1", PHOTO.size)) == np.asarray(PHOTO)).all()
    assert "nothing is repainted" in caplog.text


@pytest.mark.parametrize("size", [(24, 32), (32, 32), (32, 23), (1, 9)])
def test_a_mask_of_another_shape_is_refused(size, tmp_path):
    PHOTO.save(tmp_path / "in.png")
    Image.new("L", size, 255).save(tmp_path / "mask.png")
    flags = ["-i", tmp_path / "in.png", "--mask", tmp_path / "mask.png", "-o", tmp_path / "out.png"]
    status, _, err = run_cli("generate", "-m", model_file("sd1"), *flags)
    assert status == 2
    assert f"the mask is {size[0]}x{size[1]} and the picture is 32x24" in err
    assert not (tmp_path / "out.png").exists()


def test_inverting_and_blurring_a_mask(pipeline):
    mask = mask_with((8, 8, 16, 16))
    assert np.array_equal(inpainted(pipeline, mask, invert_mask=True), inpainted(pipeline, ImageOps.invert(mask)))
    for blur in (2, (3, 0)):
        soft = inpainted(pipeline, mask.filter(ImageFilter.GaussianBlur(blur)))
        assert np.array_equal(inpainted(pipeline, mask, mask_blur=blur), soft)
        assert not np.array_equal(inpainted(pipeline, mask), soft)


@pytest.mark.parametrize("channels", [4, 9])
def test_only_masked_is_diffusers_padding_mask_crop(channels, sd):
    model, photo = sd("sd1", channels=9) if channels == 9 else sd("sd1"), mini.photograph(0).resize((264, 216))
    mask, processor = mask_with((100, 90, 136, 110), size=photo.size), model.pipeline.image_processor
    crop = processor.get_crop_region(mask, 88, 72, pad=4)
    part = processor.resize(photo.crop(crop), 72, 88, "fill")
    want = processor.apply_overlay(mask, photo, repainted(model, part, 0.5, mask.crop(crop).resize((88, 72), 0)), crop)

    settings = {"init_img": photo, "mask": mask, "strength": 0.5, "only_masked": True, "masked_content": "original"}
    made, wider = (ours(model, **settings, mask_padding=padding) for padding in (4, 28))
    box = mask.getbbox()
    assert psnr(made.crop(box), want.crop(box)) > 50 > psnr(wider.crop(box), want.crop(box))
    assert np.array_equal(np.asarray(made)[np.asarray(mask) == 0], np.asarray(photo)[np.asarray(mask) == 0])


def test_the_box_holds_the_mask_and_its_padding_within_the_picture():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size, shape = rng.integers(1, 90, (2, 2)).tolist()
        (left, right), (top, bottom) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in size)
        box = box_around(mask_with((left, top, right, bottom), size=tuple(size)), 3, shape)
        assert 0 <= box[0] <= max(left - 3, 0) and min(right + 3, size[0]) <= box[2] <= size[0]
        assert 0 <= box[1] <= max(top - 3, 0) and min(bottom + 3, size[1]) <= box[3] <= size[1]
        width, height = box[2] - box[0], box[3] - box[1]
        assert abs(width * shape[1] - height * shape[0]) <= max(shape) or width == size[0] or height == size[1]


@pytest.mark.parametrize(("margins", "box"), [(5, (5, 5, 5, 5)), ("8,0", (8, 0, 8, 0)), ([0, 3, 16, 0], (0, 3, 16, 0))])
def test_outpainting_paints_a_margin(margins, box, pipeline):
    [made] = pipeline.generate(init_img=PHOTO, outpaint=margins, steps=1, cfg_scale=1)
    extended = np.pad(PHOTO, [box[1::2], box[::2], (0, 0)], "edge")
    assert np.array_equal(made, inpainted(pipeline, ImageOps.expand(Image.new("L", PHOTO.size), box, 255), extended))
    assert np.array_equal(ImageOps.crop(made, box), PHOTO) and psnr(made, extended) < 30


def test_what_painting_starts_from(pipeline):
    mask, spotted = mask_with((8, 8, 16, 16)), PHOTO.copy()
    spotted.paste("red", mask.getbbox())

    def made(photo, content):
        return pipeline.generate(init_img=photo, mask=mask, steps=2, strength=0.3, masked_content=content)[0].tobytes()

    assert made(PHOTO, "fill") == made(spotted, "fill") and made(PHOTO, "original") != made(spotted, "original")
    assert len({made(PHOTO, content) for content in ("fill", "original", "noise", "nothing")}) == 4
    assert psnr(filled(spotted, mask), PHOTO) > psnr(spotted, PHOTO) + 6


def test_mistakes_in_masks_and_margins(pipeline, caplog):
    for settings, words in [
        ({"outpaint": "1,2,3"}, "takes 1 or 2 or 4 values"),
        ({"outpaint": 16000}, "over the limit"),
        ({"mask": mask_with((0, 0, 0, 0)), "only_masked": True}, "nothing to paint"),
    ]:
        with pytest.raises(sdrt.SettingError, match=words):
            pipeline.generate(init_img=PHOTO, **settings)
    [made] = pipeline.generate(init_img=PHOTO, steps=1, only_masked=True, mask_blur=3)
    assert "only_masked has no effect without mask" in caplog.text and "mask" not in made.info["sdrt"]
