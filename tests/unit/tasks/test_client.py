import httpx
from prefect.client.base import PrefectHttpxSyncClient
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED, temporary_settings

from crossframe.tasks.client import open_api_client


def test_first_retries_after_503_have_short_delays(monkeypatch):
    status_codes, delays = iter([503, 503, 503, 200]), []
    transport = httpx.MockTransport(lambda request: httpx.Response(next(status_codes)))
    monkeypatch.setattr(PrefectHttpxSyncClient, "_transport_for_url", lambda *_: transport)
    monkeypatch.setattr("prefect.client.base.time", type("Clock", (), {"sleep": delays.append}))
    settings = {PREFECT_API_URL: "http://127.0.0.1:1/api", PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}
    with temporary_settings(settings), open_api_client() as client:
        assert client.request("GET", "/health").is_success
    assert delays[0] < delays[1] < 1 < delays[2]
