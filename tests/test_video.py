"""Videos as users meet them: files, the command line, batches and the server."""

import io
import json
import shlex

import av
import numpy as np
import pytest
import wan_miniatures as mini
from helpers import psnr, run_cli
from PIL import Image, ImageSequence
from sd_miniatures import photograph

import sdrt
from sdrt.pictures import metadata, video

SMALL = ["--device", "cpu", "-W", 32, "-H", 16, "--steps", 1, "--cfg-scale", 1, "--video-frames", 5]
PROMPT = 'a kite; 猫 = #1\n\\ "sea"'


def frames_of(source):
    with av.open(source) as container:
        return [np.asarray(frame.to_image()) for frame in container.decode(video=0)], container.streams[0].average_rate


@pytest.fixture
def clip():
    made = sdrt.Video((photograph(0).resize((96, 64)).crop((i, 0, i + 64, 48)) for i in range(13)), fps=24)
    arguments = {"prompt": PROMPT, "negative_prompt": "", "steps": 1, "sampling_method": "euler", "rng": "cpu"}
    metadata.record(made, "wan", arguments | {"width": 64, "height": 48, "seed": 7, "video_frames": 13})
    return made


@pytest.mark.parametrize("suffix", ["mp4", "webm", "webp", "gif"])
def test_a_file_has_the_frames_their_rate_and_the_record(suffix, clip, tmp_path):
    sdrt.save(clip, path := tmp_path / f"a.{suffix}")
    if suffix in ("mp4", "webm"):
        frames, rate = frames_of(path)
        assert rate == 24
    else:
        with Image.open(path) as picture:
            read = [(np.asarray(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(picture)]
        frames, durations = zip(*read, strict=True)
        assert sum(durations) == pytest.approx(13_000 / 24, abs=5)
    assert psnr(frames, clip) > 28 > psnr(frames[::-1], clip)
    assert metadata.recorded_arguments(video.open_for_record(path))["prompt"] == PROMPT
    assert "--video-frames 13" in run_cli("inspect", path)[1]
    sdrt.save(clip, path, metadata=False)
    assert b"kite" not in path.read_bytes() and "does not record" in run_cli("inspect", path)[2]
    path.write_bytes(b"<html>")
    assert "cannot read" in run_cli("inspect", path)[2]


def test_numbered_pictures_are_exact(clip, tmp_path):
    sdrt.save(clip, tmp_path / "frame-%03d.png")
    assert np.array_equal([Image.open(tmp_path / f"frame-{i:03}.png").copy() for i in range(13)], clip)
    with pytest.raises(sdrt.SettingError, match="a video is written as mp4, webm, webp or gif"):
        sdrt.save(clip, io.BytesIO(), format="png")


@pytest.fixture
def generate(wan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags, variant="t2v": run_cli("generate", "-m", wan(variant).folder, "-p", "a kite", *SMALL, *flags)


def test_the_command_rounds_the_length_and_its_record_makes_the_clip_again(generate, wan, caplog):
    status, out, _ = generate("-M", "vid_gen", "--video-frames", 4, "--fps", 8)
    assert (status, out.split()[0]) == (0, "output.mp4") and "video_frames 4 is rounded up to 5" in caplog.text
    frames, rate = frames_of("output.mp4")
    assert (len(frames), rate) == (5, 8)
    assert "--fps" in shlex.split(run_cli("inspect", "output.mp4")[1])
    assert run_cli("generate", "--from", "output.mp4", "-m", wan("t2v").folder, "--device", "cpu")[0] == 0
    assert np.array_equal(frames_of("output_1.mp4")[0], frames)


@pytest.mark.slow
def test_the_command_writes_frames_and_takes_key_frames(generate, tmp_path):
    mini.FIRST.save("first.png")
    assert generate("-i", "first.png", "--end-img", "first.png", "-o", "f/%02d.png", variant="i2v-a14b")[0] == 0
    assert sorted(path.name for path in (tmp_path / "f").iterdir()) == [f"0{i}.png" for i in range(5)]
    assert "--end-img first.png" in run_cli("inspect", "f/03.png")[1]
    assert generate("--video-frames", 1, "-o", "still.jpg")[0] == 0 and Image.open("still.jpg").size == (32, 16)
    for flags, words in [
        (["--sheet"], "is for pictures"),
        (["--compare", "steps=1,2"], "is for pictures"),
        (["--high-noise-sampling-method", "heun"], "share one sampler"),
        (["-o", "a.avi"], "must end in one of"),
    ]:
        assert words in generate(*flags)[2]


@pytest.mark.slow
def test_no_work_is_lost_to_an_encoder(generate, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(av, "codecs_available", set())
        patch.setattr(sdrt.Pipeline, "fulfil", None)
        assert "has no libx264" in generate("-o", "a.mp4")[2]

    monkeypatch.setitem(video._CONTAINERS, "MP4", video._CONTAINERS["MP4"]._replace(codec_options={"preset": "none"}))
    status, _, err = generate("-o", "a.mp4")
    [folder] = tmp_path.iterdir()
    assert status == 1 and "frames are kept in" in err and folder.name in err and len(list(folder.glob("*.png"))) == 5


@pytest.mark.slow
def test_a_batch_makes_videos_and_resumes(wan, tmp_path):
    rows = [{"prompt": "a kite", "name": "kite.gif"}, {"prompt": "the sea", "video_frames": 9}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["batch", tmp_path / "rows.jsonl", "-o", tmp_path / "out", "-m", wan("t2v").folder, *SMALL]
    assert "a video is written as" in run_cli(*command, "--format", "png")[2]
    assert "2 made" in run_cli(*command)[1] and "0 made, 2 there already" in run_cli(*command)[1]
    [mp4] = (tmp_path / "out").glob("*.mp4")
    assert len(frames_of(mp4)[0]) == 9 and Image.open(tmp_path / "out/kite.gif").n_frames == 5
