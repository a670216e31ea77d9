import asyncio
import base64

import bentoml
import httpx
import pytest
from support import PEOPLE

from dropnet.serve.service import create_service
from dropnet.serve.settings import Settings

KEY = "a-key-for-these-tests"
CROP = PEOPLE[0].read_bytes()


def test_with_a_key_only_the_probes_and_the_pages_are_open(start):
    service = start(api_key=KEY)
    for path in ("/", "/docs", "/openapi.json", "/static/page.js", "/livez", "/readyz"):
        assert service.get(path).status_code == 200
    for path in ("/v1/models", "/metrics", "/schema.json", "/predict", "/unknown"):
        assert service.get(path).status_code == 401
    for wrong in (KEY, f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode()):
        answer = service.predict(content=CROP, headers={"Authorization": wrong})
        assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    right = {"Authorization": f"Bearer {KEY}", "Host": "tags.example"}
    assert service.predict(content=CROP, headers=right).status_code == 200
    with bentoml.SyncHTTPClient(service.url, token=KEY) as client:
        answer = client.predict("pedestrian", [base64.b64encode(CROP).decode()])
    assert "scores" in answer["results"][0]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:3000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_other_sites_are_refused(service, headers, status):
    assert service.predict(content=CROP, headers=headers).status_code == status


@pytest.mark.parametrize(("no_api_key", "status"), [(False, 403), (True, 200)])
def test_beyond_loopback_it_stays_closed_unless_opened_by_name(no_api_key, status):
    """As under `bentoml serve --host`. The app is called directly, with no socket."""
    app = create_service(Settings(models=("face",), no_api_key=no_api_key)).to_asgi()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://192.0.2.1")
    answer = asyncio.run(client.get("/v1/models", headers={"Host": "localhost"}))
    assert answer.status_code == status
