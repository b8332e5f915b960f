import pytest

from crossframe.io.credentials import redact_secrets, replace_secrets_with_references, resolve_secret_references


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter22@example.invalid/a.csv",
        "https://me:hun@ter22@example.invalid:8443/a@b.csv",
        "https://hunter22@example.invalid/a.csv",
        "https://example.invalid/a.csv?sv=2026&sig=hunter22%2B",
        "https://me:hunter22@example.invalid/a.csv?sig=hunter22b",
        "s3://KEY:hun/ter22@bucket/a.csv",
        "postgresql://me:hunter22@example.invalid/db",
        "abfss://box@account.example.invalid/a.csv?sig=hunter22",
    ],
)
def test_url_credentials_round_trip_through_references(url):
    assert "ter22" not in redact_secrets(f"Cannot open {url!r}.") + replace_secrets_with_references(url)
    assert replace_secrets_with_references(replace_secrets_with_references(url)) == replace_secrets_with_references(url)
    assert resolve_secret_references(replace_secrets_with_references(url)) == url


@pytest.mark.parametrize(
    "path",
    ["/data/a:b@c?.csv", "s3://bucket/part-?.csv", "https://example.invalid:8443/a@b.csv", "abfss://box@account/a"],
)
def test_paths_without_credentials_are_unchanged(path):
    assert replace_secrets_with_references(path) == redact_secrets(path) == path


def test_urls_with_different_queries_get_distinct_references():
    urls = [f"https://example.invalid/export.csv?id={number}" for number in (1, 2)]
    assert list(map(resolve_secret_references, list(map(replace_secrets_with_references, urls)))) == urls
