import base64
import json
import os
import re
import subprocess
from datetime import datetime, timezone

import pytest
from support import DROPNET, PEOPLE

from dropnet.serve import log_stream

pytestmark = pytest.mark.slow

CROP = PEOPLE[0].read_bytes()


def line_for(service, request_id):
    def found():
        return [line for line in service.log_lines() if line["request_id"] == request_id]

    service.wait_for(found)
    (line,) = found()
    return line


def test_a_request_gets_one_line_with_the_id_that_its_reply_echoes(service):
    files = [("f", ("private-name.jpg", CROP))] * 2
    answer = service.predict(files=files, headers={"X-Request-ID": "order-17"})
    assert answer.headers["X-Request-ID"] == "order-17"
    line = line_for(service, "order-17")
    logged = datetime.strptime(line.pop("time"), "%Y-%m-%dT%H:%M:%S.%f%z")
    assert 0 < (datetime.now(timezone.utc) - logged).total_seconds() < 60
    assert line.pop("duration_ms") > 0
    assert line == {
        "request_id": "order-17",
        "client": "127.0.0.1",
        "method": "POST",
        "path": "/v1/models/pedestrian/predict",
        "status": 200,
        "model": "pedestrian",
        "model_hash": answer.json()["model_hash"],
        "images": 2,
    }


@pytest.mark.parametrize("given", [None, "", "a" * 129, 'a "b"', "é".encode()])
def test_a_missing_or_unsound_id_is_replaced(service, given):
    headers = {} if given is None else {"X-Request-ID": given}
    ids = {service.get("/livez", headers=headers).headers["X-Request-ID"] for _ in range(2)}
    assert len(ids) == 2 and all(re.fullmatch("[0-9a-f]{32}", each) for each in ids)


def test_every_kind_of_error_has_an_id_and_a_line_without_the_requests_content(service):
    secret = base64.b64encode(CROP).decode()[600:640]
    for answer in [
        service.get("/no%0Apath", params={"key": secret}),
        service.get("/predict"),
        service.get("/v1/models", headers={"Host": "site.example"}),
        service.predict(content=secret),
        service.post("/predict", json={"model": "face", "images": secret}),
        service.post("/predict", json={"model": secret, "images": [secret]}),
        service.get("/livez", headers={"Long": "a" * 2**16}),
    ]:
        line = line_for(service, answer.headers["X-Request-ID"])
        assert (line["status"], line["error"]) == (
            answer.status_code,
            answer.json()["error"]["code"],
        )
    assert secret not in service.log.read_text()


def test_a_client_that_hangs_up_is_logged_as_499(start, capfd):
    service = start()
    service.gate.open.clear()
    abandoned = service.begin(len(CROP), CROP)
    service.wait_for_queue(1)
    abandoned.close()
    service.wait_for_queue(0)
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert [line["status"] for line in lines if line["method"] == "POST"] == [499]


def test_a_pipe_that_nobody_reads_stalls_neither_the_service_nor_its_stop(folders, client_of):
    command = [*DROPNET, "serve", "-m", folders / "face", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("Listening on"))
            service = client_of(int(address.rpartition(":")[2]))
            for _ in range(400):  # A pipe holds 64 KiB, which is under 200 of these lines.
                assert service.get("/" + "a" * 200).status_code == 404
            # For this one, uvicorn writes a line of its own.
            assert service.connect(b"no HTTP\r\n\r\n").recv(12) == b"HTTP/1.1 400"
            assert service.get("/livez").is_success
            service.close()
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_lines_that_find_no_room_are_counted_and_the_rest_stay_whole(monkeypatch):
    monkeypatch.setattr(log_stream, "MOST_WAITING_LINES", 5)
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as pipe:
        stream, line = log_stream.QueuedStream(pipe), "é" * 2**20 + "\n"
        for _ in range(20):
            stream.write(line)
        lines = [reader.readline() for _ in range(5)]
        stream.write("last\n")
        lines += iter(reader.readline, "last\n")
    notices = [
        re.fullmatch(r"Nobody .* (\d+) lines were dropped.\n", n) for n in lines if n != line
    ]
    assert 14 <= sum(int(notice[1]) for notice in notices) == 20 - lines.count(line)


def test_the_log_can_be_turned_off(start_command, folders):
    service = start_command("-m", folders / "face", "--no-request-log")
    assert service.get("/v1/models").headers["X-Request-ID"]
    assert service.log_lines() == []


def test_a_trace_continues_the_callers_and_is_linked_to_the_log(start_command, folders, collector):
    service = start_command("-m", folders / "pedestrian", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    trace_id = "0123456789abcdef" * 2
    headers = {"X-Request-ID": "traced", "traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    model_hash = service.predict(content=CROP, headers=headers).json()["model_hash"]
    own_id = service.predict(content=CROP).headers["X-Request-ID"]
    assert line_for(service, "traced")["trace_id"] == trace_id
    service.process.terminate()  # The spans that are left are sent as it stops.
    assert service.process.wait(30) == 0
    requests = {
        span["dropnet.request_id"]: (name, trace, span["dropnet.model_hash"])
        for name, trace, span in collector.spans
        if "dropnet.request_id" in span
    }
    assert requests == {
        "traced": ("dropnet", trace_id, model_hash),
        own_id: ("dropnet", line_for(service, own_id)["trace_id"], model_hash),
    }
