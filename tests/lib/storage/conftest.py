import pytest

from cortex.lib.storage import download
from tests.support.web import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A TLS server that the product trusts."""
    with Site() as site:
        site.authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        monkeypatch.setenv("no_proxy", "*")
        yield site


@pytest.fixture
def no_retry_waits(monkeypatch):
    monkeypatch.setattr(download, "RETRY_WAITS", (0, 0))
