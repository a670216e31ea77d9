import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from socketserver import StreamRequestHandler
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from scenes.drawn import DETECTOR, RED, frame, write_video
from scenes.rtsp_server import PASSWORD, RtspServer
from support import DROPNET, FIXED_MODEL, dropnet

from dropnet import DropnetError
from dropnet.cli.scene_options import SceneOptions
from dropnet.results import Result
from dropnet.scenes import live
from dropnet.scenes.addresses import is_live, public_name
from dropnet.scenes.live import LiveFrames, appending, tag_live
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.scenes.video_tagger import VideoTagger


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:SECRET@cam:554/one", "rtsp://cam:554/one"),
        (" rtsp://me:SEC@RET@[::1]/one\n", "rtsp://[::1]/one"),
        ("me:SECRET@cam/Streaming/Channels/101", "cam/Streaming/Channels/101"),
        ("rtsp://cam/h264Preview_01_main", "rtsp://cam/h264Preview_01_main"),
        ("rtsp://me:S@E/C?R#ET@cam/one", "rtsp://***"),
        ("rtsp://me:1234/56@cam/one", "rtsp://***"),
        ("rtsp://me:SECRET/one", "rtsp://***"),
        ("http://cam/video.cgi?user=me&pwd=SEC@RET", "http://cam/video.cgi"),
        ("http://cam/video.cgi?SECRET", "http://cam/video.cgi"),
        ("http://cam/cgi/loginuse=me&loginpas=SECRET", "http://cam/cgi/***"),
        ("rtsp://cam/user=me&password=SEC@RET&channel=1", "rtsp://cam/***"),
        ("rtsp://cam/user_me_password_secret_channel_1", "rtsp://cam/***"),
        ("rtsps://cam:7441/kT3vXq9LmZ2aB7cD", "rtsps://cam:7441/***"),
        ("/dev/video0", "/dev/video0"),
    ],
)
def test_a_streams_name_holds_no_password(address, name):
    assert public_name(address) == name


@pytest.mark.parametrize(
    "address",
    ["me:SECRET@127.0.0.1/one", "127.0.0.1/v.cgi?loginpas=SECRET", "rtsp:/me:SECRET@127.0.0.1//a"],
)
def test_the_error_for_a_mistyped_address_holds_no_password(address):
    refused = dropnet("tag", address, "-m", FIXED_MODEL)
    assert (refused.returncode, "There is no file" in refused.stderr) == (2, True)
    assert "SECRET" not in refused.stderr


@pytest.mark.parametrize("command", [[], ["serve"], ["find", "a", "--from"]])
def test_the_error_for_an_address_in_the_wrong_place_holds_no_password(command):
    refused = dropnet(*command, "rtsp://me:SECRET@127.0.0.1/one")
    assert (refused.returncode, "rtsp://127.0.0.1/one" in refused.stderr) == (2, True)
    assert "SECRET" not in refused.stderr


def test_an_address_may_have_spaces_around_it():
    assert is_live(" RTSP://127.0.0.1/one ")
    assert not is_live("photos/rtsp.jpg")


JPEG = cv2.imencode(".jpg", frame((9, 9, RED))[..., ::-1])[1].tobytes()


def bare_jpegs():
    while True:
        yield JPEG
        time.sleep(0.01)


@contextmanager
def serving(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def http_camera(content_type, parts, tls=None, heard=None):
    """Sends what `parts()` yields to each client. `heard` gets the first line of each request."""

    class Camera(BaseHTTPRequestHandler):
        def parse_request(self):
            if heard is not None:
                heard.append(self.raw_requestline.decode())
            return super().parse_request()

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            with suppress(OSError):
                for part in parts():
                    self.wfile.write(part)

    with serving(Camera, tls) as host:
        yield f"http{'s' if tls else ''}://me:SECRET@{host}/video"


def first_frame(url, **options):
    """It also shows that the reader ends."""
    frames = LiveFrames(url, 10, **options)
    first = next(iter(frames))
    assert frames.has_closed(timeout=30)
    return first.pixels()


def certificate(name):
    """A server's TLS with a self-signed certificate, which is saved as `camera.pem`."""
    if not shutil.which("openssl"):
        pytest.skip("It needs openssl on PATH.")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out camera.pem"
    names = ["-subj", "/CN=camera", "-addext", f"subjectAltName={name}"]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("camera.pem", "key.pem")
    return tls


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
@pytest.mark.parametrize(("name", "trusted"), [("IP:127.0.0.1", ""), ("DNS:other", "camera.pem")])
def test_nothing_is_sent_to_a_camera_with_a_wrong_certificate(scheme, name, trusted, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", trusted)
    heard = []
    with (
        http_camera("image/jpeg", bare_jpegs, certificate(name), heard) as url,
        pytest.raises(DropnetError, match="--insecure"),
    ):
        first_frame(url.replace("https", scheme))
    assert heard == []


def test_a_self_signed_camera_is_read_if_it_is_trusted_or_with_the_switch(monkeypatch):
    with http_camera("image/jpeg", bare_jpegs, certificate("IP:127.0.0.1")) as url:
        assert first_frame(url, insecure=True)[20, 20].tolist() == pytest.approx(RED, abs=5)
        monkeypatch.setenv("SSL_CERT_FILE", "camera.pem")
        assert first_frame(url)[20, 20].tolist() == pytest.approx(RED, abs=5)


def test_https_goes_through_the_environments_proxy(monkeypatch):
    heard = []
    with http_camera("", list, heard=heard) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.delenv("no_proxy", raising=False)
        with pytest.raises(DropnetError):
            first_frame("https://127.0.0.1:9/video")
    assert heard[0].startswith("CONNECT 127.0.0.1:9")


def test_the_password_may_come_from_the_environment(monkeypatch):
    heard = []
    with http_camera("image/jpeg", bare_jpegs, heard=heard) as url:
        with pytest.raises(DropnetError, match="set DROPNET_CAMERA_PASSWORD"):
            first_frame(url + "?pwd={password}")
        monkeypatch.setenv("DROPNET_CAMERA_PASSWORD", "a/b&c")
        first_frame(url + "?pwd={password}")
    assert heard == ["GET /video?pwd=a%2Fb%26c HTTP/1.1\r\n"]


@pytest.mark.parametrize(
    "answer", ["461 Unsupported Transport", "200 OK\r\nTransport: RTP/AVP;unicast\r\nSession: 1"]
)
def test_udp_is_tried_if_a_camera_refuses_tcp(answer):
    sdp = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:one\r\n"
    transports = []

    class Camera(StreamRequestHandler):
        def handle(self):
            while lines := list(iter(lambda: self.rfile.readline().decode().strip(), "")):
                headers = dict(line.split(": ", 1) for line in lines[1:])
                status, body = "200 OK", sdp if lines[0].startswith("DESCRIBE") else ""
                if "Transport" in headers:
                    transports.append(headers["Transport"].partition(";")[0])
                    status = answer if len(transports) == 1 else "404 Not Found"
                head = f"CSeq: {headers['CSeq']}\r\nContent-Length: {len(body)}"
                self.wfile.write(f"RTSP/1.0 {status}\r\n{head}\r\n\r\n{body}".encode())

    with serving(Camera) as host, pytest.raises(DropnetError, match="404"):
        first_frame(f"rtsp://{host}/one")
    assert transports == ["RTP/AVP/TCP", "RTP/AVP/UDP"]


def test_a_camera_whose_picture_stops_is_lost_though_its_sound_goes_on(monkeypatch):
    def pictures_then_sound():
        written = []
        with av.open(SimpleNamespace(write=written.append), "w", "mpegts") as file:
            video = file.add_stream("mpeg2video", 25, width=256, height=160, gop_size=999)
            sound = file.add_stream("mp2", 48000, layout="mono")
            for _ in range(20):  # with one key frame, which must not be lost
                file.mux(video.encode(av.VideoFrame.from_ndarray(frame(), format="rgb24")))
            for count in range(3000):
                part = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.int16), layout="mono")
                part.sample_rate, part.pts = 48000, 48000 * count
                file.mux(sound.encode(part))
                yield b"".join(written)
                written.clear()
                time.sleep(0.02)
        ended.set()

    ended = threading.Event()
    monkeypatch.setattr(live, "_TIMEOUT", 1.0)
    with http_camera("video/mp2t", pictures_then_sound) as url:
        frames = LiveFrames(url, 10)
        assert None in frames
    assert (frames.received >= 15, ended.is_set()) == (True, False)


def test_on_macos_the_main_thread_opens_the_camera_first(monkeypatch):
    openers = []

    def camera(number):
        openers.append(threading.current_thread())
        return SimpleNamespace(read=lambda: (True, frame()), release=lambda: None)

    monkeypatch.setattr(cv2, "VideoCapture", camera)
    monkeypatch.setattr(live, "sys", SimpleNamespace(platform="darwin"))
    first_frame("camera:0")
    assert openers[0] is threading.main_thread()


@pytest.mark.slow
def test_the_command_stops_at_once_while_a_camera_is_silent(yolox):
    with socket.create_server(("127.0.0.1", 0)) as camera:
        url = f"rtsp://127.0.0.1:{camera.getsockname()[1]}/one"
        command = [*DROPNET, "tag", url, "-m", FIXED_MODEL, "--detect", "--detector", yolox]
        camera.settimeout(120)
        with subprocess.Popen(command) as job, camera.accept()[0]:
            job.terminate()
            assert job.wait(8) == 0


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


@pytest.mark.slow
def test_a_slow_reader_gets_the_newest_frame_and_hears_of_a_lost_connection():
    head = f"--edge\r\nContent-Type: image/jpeg\r\nContent-Length: {len(JPEG)}\r\n\r\n".encode()
    go_on = threading.Event()

    def parts():
        yield from [head + JPEG + b"\r\n"] * 60
        go_on.wait(30)
        yield from [head + JPEG + b"\r\n"] * 60

    with http_camera("multipart/x-mixed-replace; boundary=edge", parts) as url:
        frames = LiveFrames(url, 1000)
        each = iter(frames)
        assert abs(next(each).time - time.time()) < 30
        go_on.set()
        while frames.received < 130:  # It has connected again.
            time.sleep(0.01)
        lost, newest = islice(each, 2)
        each.close()
    assert (lost, newest.number >= 130) == (None, True)


def test_a_recording_and_a_playlist_are_refused():
    write_video("a.mkv", [frame()] * 30, codec="mpeg4", pixel_format="yuv420p")
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n"
    for kind, content, message in [
        ("video/x-matroska", Path("a.mkv").read_bytes(), "it is a recording"),
        ("application/vnd.apple.mpegurl", playlist, "gives no video"),
    ]:
        with http_camera(kind, [content].copy) as url, pytest.raises(DropnetError) as raised:
            list(LiveFrames(url, 10))
        assert message in str(raised.value)
        assert "SECRET" not in str(raised.value)


@pytest.mark.slow
def test_a_cameras_track_is_reported_when_it_settles_and_when_it_ends(tagger, monkeypatch):
    class Camera:
        def __init__(self, number):
            assert number == 2

        def read(self):
            time.sleep(0.005)
            return True, frame((9, 9, RED))[..., ::-1].copy()

        def release(self):
            pass

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    frames, found = LiveFrames("camera:2", 100), []
    videos = VideoTagger(SceneModels([SceneTagger(tagger, DETECTOR)]), frames.name)
    for results in tag_live(frames, videos):
        found += results
        if frames.taken == 15:
            frames.stop()
    assert [(r.track.state, r.track.frames) for r in found] == [("settled", 10), ("ended", 15)]
    assert found[1].scores == pytest.approx(
        tagger.tag_boxes(frame((9, 9, RED)), [[9, 9, 41, 73]])[0].scores
    )


@pytest.mark.parametrize(
    ("last", "kept"),
    [("", False), ('{"sour', False), ('{"source":"a\0', False), ('{"a":1}', True), ("x", True)],
)
def test_records_are_added_after_the_last_whole_line(last, kept):
    Path("out.jsonl").write_text('{"source":"a"}\n' + last)
    with appending("out.jsonl") as write:
        write([Result("b")])
        between = last + "\n" if kept else ""
        assert Path("out.jsonl").read_text() == f'{{"source":"a"}}\n{between}{{"source":"b"}}\n'


@pytest.mark.skipif(os.name != "posix", reason="It limits the size of files.")
def test_a_full_disk_leaves_whole_records():
    program = """if True:
        import resource
        from dropnet.results import Result
        from dropnet.scenes.live import appending
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
        with appending("out.jsonl") as write:
            write([Result("a"), Result("b"), Result("c")])"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "File too large: 'out.jsonl'" in ended.stderr
    assert Path("out.jsonl").read_text() == '{"source":"a"}\n{"source":"b"}\n'


def test_live_records_go_into_json_lines_only():
    with pytest.raises(DropnetError, match=r"must end in \.jsonl"), appending("out.csv"):
        pass


def test_live_input_comes_alone_and_needs_detection():
    for options, paths, message in [
        (SceneOptions(), ["camera:0"], "needs --detect"),
        (SceneOptions(detect=True), ["camera:0", "a.jpg"], "alone"),
        (SceneOptions(detect=True, annotate=Path("shown")), ["camera:0"], "is for files"),
    ]:
        assert options.is_live(paths)
        with pytest.raises(DropnetError, match=message):
            options.tag_live([], paths, None, print)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mediamtx"), reason="It needs mediamtx on PATH.")
def test_the_command_outlives_a_restart_of_a_real_rtsp_server(yolox, tmp_path):
    def with_key_frames(stream):
        stream.options = {"g": "5", "bf": "0"}

    pixels = frame()
    pixels[64:96, 96:128] = RED
    write_video("loop.mp4", [pixels] * 10, 10, "libx264", "yuv420p", with_key_frames)
    options = ["-m", str(FIXED_MODEL), "--detect", "--detector", str(yolox)]
    with RtspServer("loop.mp4", 10, tmp_path) as server:
        refused = dropnet("tag", server.url.replace(PASSWORD, "wrong-word"), *options)
        command = [*DROPNET, "tag", server.url, *options]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as job:
            watchdog = threading.Timer(120, job.kill)
            watchdog.start()
            lines = [job.stdout.readline()]
            server.stop()
            lines.append(job.stdout.readline())
            server.start()
            lines.append(job.stdout.readline())
            job.send_signal(signal.SIGTERM)
            rest, log = job.communicate()
            watchdog.cancel()
    assert (refused.returncode, "401" in refused.stderr) == (2, True)
    assert "wrong-word" not in refused.stderr
    found = [json.loads(line) for line in [*lines, *rest.splitlines()]]
    stages = [(record["track"]["id"], record["track"]["state"]) for record in found]
    assert stages == [(1, "settled"), (1, "ended"), (2, "settled"), (2, "ended")]
    assert (job.returncode, found[0]["source"]) == (0, server.name)
    assert "is back" in log
    assert PASSWORD not in log
