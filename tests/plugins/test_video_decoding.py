from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from video_clips import write_clip

from petdino_core import PetDinoError
from petdino_core.data import read_image
from petdino_video import Video, read_frame
from petdino_video.encoding import write_video

FRAME_COUNT = 24
CODECS = [("libx264", "mp4"), ("libx265", "mov"), ("libvpx-vp9", "webm"), ("libx264", "mkv"), ("mpeg4", "avi")]


def render_numbered_frames(count=FRAME_COUNT):
    """The top half's grey level is ten times the index. The bottom half is noise, which gives each frame bytes."""
    generator = np.random.default_rng(0)
    for index in range(count):
        pixels = np.full((64, 96, 3), 10 * index, np.uint8)
        pixels[48:] = generator.integers(256, size=(16, 96, 3))
        yield Image.fromarray(pixels)


def read_numbers(video, stride=1):
    return [round(np.asarray(frame.to_image())[:16].mean() / 10) for frame in video.iterate_frames(stride)]


@pytest.mark.parametrize(("codec", "suffix"), CODECS)
def test_whole_and_truncated_files_give_the_right_frames(tmp_path, codec, suffix):
    options = {"movflags": "faststart"} if suffix in ("mp4", "mov") else {}
    path = write_clip(tmp_path / f"a.{suffix}", render_numbered_frames(), codec, **options)
    video = Video(path)
    assert read_numbers(video) == list(range(FRAME_COUNT))
    assert [round(frame.time, 3) for frame in video.iterate_frames(5)] == [0, 0.5, 1, 1.5, 2]
    assert not video.damage
    content = path.read_bytes()
    for fraction in 0.5, 0.6, 0.7, 0.8:
        path.write_bytes(content[: round(fraction * len(content))])
        numbers = read_numbers(video)
        assert numbers == list(range(len(numbers)))
        assert 0 < len(numbers) < FRAME_COUNT
        assert video.damage == "it is truncated"


def test_audio_that_outlasts_the_frames_is_not_truncation(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        video_stream = container.add_stream("mpeg4", 10)
        audio_stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        container.mux(video_stream.encode(av.VideoFrame.solid(640, 480)) + video_stream.encode())
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), layout="mono")
        samples.sample_rate = 8000
        container.mux(audio_stream.encode(samples) + audio_stream.encode())
    video = Video(tmp_path / "a.mkv")
    assert (read_numbers(video), video.damage) == ([0], "")


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    stored = Image.new("RGB", (96, 64))
    stored.paste("red", (0, 0, 32, 16))
    path = tmp_path / "a.mov"
    write_clip(path, [stored], configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    expected = np.asarray(stored.rotate(degrees, expand=True), float)[:, :: -1 if is_mirrored else 1]
    assert np.abs(np.asarray(read_frame(path)) - expected).mean() < 2


def test_non_square_pixels_are_stretched(tmp_path):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    assert read_frame(write_clip(tmp_path / "a.mp4", render_numbered_frames(1), configure=configure)).size == (128, 64)


def test_variable_frame_times_and_colours_survive_encoding(tmp_path):
    times = [0, 0.02, 0.05, 0.9, 0.93, 4]
    video = Video(write_clip(tmp_path / "a.mp4", render_numbered_frames(6), times=times))
    assert [round(frame.time, 3) for frame in video.iterate_frames()] == times
    assert not video.damage
    assert read_frame(video.path, time=0.89) == read_frame(video.path, 2)
    write_video(tmp_path / "a.webm", [(time, Image.new("RGB", (97, 65), (30, 200, 90))) for time in times], 2)
    frames = list(Video(tmp_path / "a.webm").iterate_frames())
    assert [round(frame.time, 3) for frame in frames] == times
    assert frames[-1].to_image().getpixel((40, 40)) == pytest.approx((30, 200, 90), abs=4)


def test_times_increase_across_joined_streams(tmp_path):
    path = write_clip(tmp_path / "a.ts", render_numbered_frames(5))
    path.write_bytes(2 * path.read_bytes())
    times = [frame.time for frame in Video(path).iterate_frames()]
    assert times == sorted(set(times))
    assert len(times) > 5


@pytest.mark.parametrize(
    "content",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.ts", render_numbered_frames(5))
    (tmp_path / "a.mp4").write_text(content)
    with pytest.raises(PetDinoError, match="a playlist"):
        Video("a.mp4")


def test_file_name_is_not_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.mp4", render_numbered_frames(1))
    write_clip(tmp_path / "b.mp4", render_numbered_frames(3)).rename("concat:a.mp4")
    assert read_numbers(Video("concat:a.mp4")) == [0, 1, 2]


def test_image_reader_names_a_video(tmp_path):
    with pytest.raises(PetDinoError, match="it is a video"):
        read_image(write_clip(tmp_path / "a.mp4", render_numbered_frames(1)))
