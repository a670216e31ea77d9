import struct
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from scenes.drawn import BLUE, RED, figure, frame, given_job, job_of, write_video
from support import PEOPLE, records

from dropnet.formats.box_files import read_boxes
from dropnet.images.walk import ImageWalk
from dropnet.record_crops import crop_of
from dropnet.scenes.video import Video, _Clock, frame_at


@pytest.fixture
def tagger(plain_tagger):
    return plain_tagger


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_frame_is_found_again_in_a_compressed_video(name):
    def with_reordered_frames(stream):
        stream.options = {"bf": "2", "g": "10"}

    frames = [frame((6 * n, 9, RED)) for n in range(25)]
    write_video(name, frames, 30, "libx264", "yuv420p", with_reordered_frames)
    video = Video(name)
    for read, written in zip(video, frames, strict=True):
        assert np.abs(frame_at(name, read.number, read.time) - written.astype(int)).mean() < 1
    assert video.error is None


def test_a_frame_is_found_again_in_recordings_that_were_joined():
    write_video("a.ts", [frame((9, 9, RED))] * 3, 10, "libx264", "yuv420p")
    write_video("b.ts", [frame((20 * n, 9, BLUE)) for n in range(8)], 10, "libx264", "yuv420p")
    Path("both.ts").write_bytes(Path("a.ts").read_bytes() + Path("b.ts").read_bytes())
    frames = list(Video("both.ts"))
    assert len(frames) == 11
    for read in frames:
        assert np.array_equal(frame_at("both.ts", read.number, read.time), read.pixels())


def test_colours_that_cannot_be_converted_do_not_end_the_job(tagger):
    def in_ycgco(stream):
        stream.options = {"x264-params": "colormatrix=YCgCo"}

    write_video("a.mp4", [frame((9, 9, RED))] * 3, 10, "libx264", "yuv420p", in_ycgco)
    write_video("b.mov", [frame((9, 9, RED))] * 3)
    first, second = records(job_of(tagger, "."))
    assert (first.error.code, second.track.frames) == ("unreadable_video", 3)


def test_a_phones_video_is_upright_and_keeps_its_colours():
    upright = frame((0, 0, (200, 40, 40)))
    with av.open("a.mp4", "w") as file:
        stream = file.add_stream("libx264", 10, width=160, height=256, pix_fmt="yuv420p")
        stream.set_display_rotation(-90)  # The player must turn it clockwise.
        stream.codec_context.colorspace = 1  # BT.709, as in HD video
        stored = av.VideoFrame.from_ndarray(np.rot90(upright).copy(), format="rgb24")
        file.mux(stream.encode(stored.reformat(format="yuv420p", dst_colorspace="itu709")))
        file.mux(stream.encode())
    (read,) = Video("a.mp4")
    assert read.pixels()[30, 15] == pytest.approx((200, 40, 40), abs=4)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(turns, mirrored):
    def with_matrix(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    stored = frame((0, 0, RED))
    write_video("a.mov", [stored], prepare=with_matrix)
    (read,) = Video("a.mov")
    turned = np.rot90(stored, turns)
    assert np.array_equal(read.pixels(), np.fliplr(turned) if mirrored else turned)


def test_a_recording_whose_sound_begins_midway_is_read_to_its_end():
    write_video("a.ts", [figure(RED)] * 200, 25, "mpeg2video", "yuv420p")
    with av.open("b.ts", "w") as file:
        file.add_stream("mpeg2video", 25, width=32, height=64)
        for track in [file.add_stream("mp2", 48000) for _ in range(3)]:
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), layout="stereo")
            sound.sample_rate = 48000
            file.mux(track.encode(sound))
    silent = Path("a.ts").read_bytes()
    # FFmpeg looks for streams near a file's start, and near its end.
    Path("both.ts").write_bytes(silent + Path("b.ts").read_bytes() + silent * 8)
    assert sum(1 for _ in Video("both.ts")) == 1800


def test_the_frames_after_a_damaged_one_are_read():
    write_video("a.avi", [frame((9, 9, RED))] * 10, 25, "msmpeg4", "yuv420p")
    with av.open("a.avi") as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][3]
    content = bytearray(Path("a.avi").read_bytes())
    content[start : start + size] = bytes(size)
    Path("a.avi").write_bytes(content)
    video = Video("a.avi")
    assert [read.number for read in video] == [1, 2, 3, 5, 6, 7, 8, 9, 10]
    assert video.error.message == "Frame 4 cannot be read."


def test_frames_past_the_limit_on_pixels_are_refused_by_name(monkeypatch):
    write_video("a.mov", [frame()])
    monkeypatch.setattr("dropnet.scenes.video.MAX_PIXELS", 40_000)
    video = Video("a.mov")
    assert list(video) == []
    assert "over 40,000 pixels" in video.error.message


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_cut_video_keeps_its_tracks_and_gets_an_error(tagger, name):
    write_video(name, [frame((9, 9, RED))] * 200, codec="ffv1", pixel_format="bgr0")
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    track, error = records(job_of(tagger, name))
    assert 3 < track.track.frames < 110
    assert error.error.code == "damaged_video"


def test_every_file_of_a_mixed_folder_is_accounted_for(tagger):
    Path("in").mkdir()
    write_video("in/a.mov", [frame()] * 3)
    Image.fromarray(frame((9, 9, RED))).save("in/b.png")
    Path("in/c.mp4").touch()
    Path("in/d.mp4").write_text("ffconcat version 1.0\nfile a.mov\n")
    empty, photo, *broken = records(job_of(tagger, "in"))
    assert (empty.withheld.code, photo.box) == ("nothing_detected", [9, 9, 41, 73])
    assert np.array_equal(crop_of(photo), figure(RED))
    assert [result.error.code for result in broken] == ["unreadable_video"] * 2


def textured():
    return np.asarray(Image.open(PEOPLE[0]).convert("RGB").resize((64, 128)))


def only_frame(name):
    (read,) = Video(name)
    return read.pixels().astype(int)


def test_an_interlaced_frame_loses_its_comb():
    def interlaced(stream):
        stream.options = {"x264-params": "bff=1", "crf": "5"}

    combed = textured().copy()
    combed[::2] = np.roll(combed, 6, axis=1)[::2]  # The top field is taken later.
    write_video("a.mp4", [combed], 25, "libx264", "yuv420p", interlaced)
    error = np.abs(only_frame("a.mp4") - textured()).mean()
    assert error < np.abs(combed.astype(int) - textured()).mean() / 2


@pytest.mark.slow
def test_hdr_gets_the_colours_of_standard_range():
    def in_pq(stream):
        stream.options = {"x264-params": "colorprim=bt2020:transfer=smpte2084", "crf": "5"}

    colour = np.array([180, 60, 40])
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    light = (bt709_to_bt2020 @ (colour / 255) ** 2.4 * 203 / 10000) ** (2610 / 16384)
    signal = ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375  # SMPTE 2084
    write_video(
        "a.mp4",
        [np.full((64, 64, 3), (255 * signal).round(), np.uint8)],
        25,
        "libx264",
        "yuv420p10le",
        in_pq,
    )
    assert only_frame("a.mp4")[32, 32] == pytest.approx(colour, abs=10)


def test_pixels_are_made_square_and_given_boxes_follow(tagger):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    write_video("a.mov", [frame((40, 9, RED))[:, ::2].copy()], prepare=anamorphic)
    assert only_frame("a.mov").shape == (160, 256, 3)
    Path("det.txt").write_text("1,1,21,10,16,64\n")
    (result,) = records(given_job(tagger, ImageWalk([Path("a.mov")]), read_boxes(Path("det.txt"))))
    assert result.box == [40, 9, 72, 73]
    assert crop_of(result)[5, 16].tolist() == list(RED)


def write_noise(target, codec, form=None, sound=None, times=range(100)):
    """Four seconds of video. `sound` is the codec of a sound track of six."""
    rng = np.random.default_rng(0)
    with av.open(target, "w", form) as file:
        stream = file.add_stream(codec, 25, width=64, height=64, pix_fmt="yuv420p")
        track = sound and file.add_stream(sound, 44100, layout="mono", bit_rate=64000)
        for time in times:
            picture = av.VideoFrame.from_ndarray(rng.integers(0, 255, (64, 64, 3), np.uint8))
            picture.pts, picture.time_base = time, Fraction(1, 25)
            file.mux(stream.encode(picture))
        file.mux(stream.encode())
        if track:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 6 * 44100), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 44100, 0
            file.mux([*track.encode(silence), *track.encode()])


def outcome(name):
    video = Video(name)
    return sum(1 for _ in video), video.error and video.error.code


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.wmv", "wmv2", "wmav2"),
        ("a.mkv", "mpeg4", "mp2"),
        ("a.flv", "flv", "aac"),
        ("a.mp4", "mpeg4", "aac"),
        ("a.h264", "libx264", None),
        ("a.vob", "mpeg2video", None),
    ],
)
def test_a_whole_video_has_no_error_even_if_its_sound_is_longer(name, codec, sound):
    write_noise(name, codec, sound=sound)
    assert outcome(name) == (100, None)


@pytest.mark.parametrize(
    ("form", "codec"), [("avi", "mpeg4"), ("asf", "wmv2"), ("matroska", "mpeg4")]
)
def test_a_video_that_was_written_into_a_pipe_is_whole(form, codec):
    with Path("piped").open("wb") as file:
        write_noise(SimpleNamespace(write=file.write), codec, form)
    assert outcome("piped") == (100, None)


@pytest.mark.parametrize(("name", "codec"), [("a.wmv", "wmv2"), ("a.mkv", "mpeg4")])
def test_a_cut_is_noticed_where_the_stream_states_no_length(name, codec):
    write_noise(name, codec)
    content = Path(name).read_bytes().replace(b"DURATION", b"SOMETHIN")
    for end in range(len(content) // 2, len(content) // 2 + 3200, 800):
        Path(name).write_bytes(content[:end])
        assert outcome(name)[1] == "damaged_video"


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wmv", "wmv2"), ("a.mpg", "mpeg2video"), ("a.ts", "mpeg2video")]
)
def test_frames_that_ffmpeg_drops_in_silence_are_noticed(name, codec):
    write_noise(name, codec)
    content = bytearray(Path(name).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 8000] = bytes(8000)
    Path(name).write_bytes(content)
    frames, error = outcome(name)
    assert (70 < frames < 100, error) == (True, "damaged_video")


def test_a_wmv_of_variable_rate_has_lost_nothing():
    write_noise("a.wmv", "wmv2", times=[n for n in range(100) if n % 7 not in (2, 4, 5)])
    assert outcome("a.wmv") == (58, None)


def test_a_recorders_pause_is_no_damage_in_mpeg_ts():
    write_noise("a.ts", "mpeg2video", times=[*range(50), *range(500, 550)])
    assert outcome("a.ts") == (100, None)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_mpeg_ts_that_is_cut_between_two_frames_is_noticed(name):
    write_noise(name, "libx264")
    assert outcome(name) == (100, None)
    with av.open(name) as file:
        start = [packet.pos for packet in file.demux()][50]
    Path(name).write_bytes(Path(name).read_bytes()[: start + 9])
    assert outcome(name)[1] == "damaged_video"


def test_frames_without_a_stamp_keep_the_recordings_pace():
    # Small frames share one of MPEG's packets, and so one stamp.
    write_video("a.mpg", [frame((n, 9, RED)) for n in range(40)], 10, "libx265", "yuv420p")
    with av.open("a.mpg") as file:
        assert None in [picture.pts for picture in file.decode()]
    assert [read.time for read in Video("a.mpg")][-1] == pytest.approx(3.9, abs=0.21)


def test_stamps_overrule_a_wrong_frame_rate():
    clock = _Clock()
    times = [clock.time_of(None if n % 5 else n / 10, 0.2) for n in range(400)]
    assert times == sorted(set(times))
    assert times == pytest.approx([n / 10 for n in range(400)], abs=0.41)


def test_a_dahua_recording_is_found_in_a_folder_and_read():
    def without_reordering(stream):
        stream.options = {"bf": "0"}

    frames = [frame((6 * n, 9, RED)) for n in range(20)]
    write_video("a.h264", frames, 10, "libx264", "yuv420p", without_reordering)
    Path("in").mkdir()
    with av.open("a.h264") as source, Path("in/a.dav").open("wb") as file:
        for n, packet in enumerate(packet for packet in source.demux() if packet.size):
            kind, size = 0xFD if packet.is_keyframe else 0xFC, packet.size + 40
            date = 0x6142C000 + n // 10
            file.write(struct.pack("<4sB3xIIIHBx", b"DHAV", kind, n, size, date, 100 * n, 8))
            file.write(bytes([0x80, 0, 32, 20, 0x81, 0, 8, 10]))  # its size, H.264 and its rate
            file.write(bytes(packet) + struct.pack("<4sI", b"dhav", size))
    (path,) = ImageWalk([Path("in")], videos=True)
    video = Video(path)
    assert ([read.time for read in video], video.error) == ([n / 10 for n in range(20)], None)
    assert frame_at(path, 15, 1.4)[20, 100] == pytest.approx(RED, abs=9)
