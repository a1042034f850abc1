"""Reading a pool's credentials, and what a change does to them."""

import codecs

import pytest
import trustme

from support.members import POOL_NAME, mount, mount_certificate
from tercet_core.errors import TercetError
from tercet_core.runtime.credentials import GRACE_SECONDS, PoolCredentials
from tercet_core.settings.process import CredentialSettings

OLD, NEW = "the-old-secret-of-the-pool", "the-new-secret-of-the-pool"


@pytest.mark.parametrize("saved", [OLD, f"{OLD}\n", f"{OLD}\r\n", codecs.BOM_UTF8 + OLD.encode()])
def test_only_the_whole_secret_admits(tmp_path, saved):
    credentials = PoolCredentials(CredentialSettings(secrets_dir=mount(tmp_path, current=saved, previous="")))
    assert credentials.admits([OLD]) and credentials.admits([NEW, OLD])
    assert not any(map(credentials.admits, ([], [""], [OLD[:-1]], [OLD + "x"], ["é\udc80"])))


def test_a_replaced_secret_lasts_for_the_grace_and_no_longer(tmp_path):
    credentials = PoolCredentials(CredentialSettings(secrets_dir=mount(tmp_path, current=OLD)))
    mount(tmp_path, current=NEW)
    for now, secrets in ((0, (NEW, OLD)), (GRACE_SECONDS - 1, (NEW, OLD)), (GRACE_SECONDS, (NEW,))):
        credentials.reload(now)
        assert credentials.secrets == secrets


@pytest.mark.parametrize(
    "entries", [{}, {"current": ""}, {"current": "hunter2"}, {"current": f"{OLD} {NEW}"}]
)
def test_a_useless_secret_is_an_error_that_never_opens_the_pool(tmp_path, entries):
    credentials = PoolCredentials(trust := CredentialSettings(secrets_dir=mount(tmp_path, current=OLD)))
    mount(tmp_path, **entries)
    for attempt in (
        lambda: PoolCredentials(trust),
        lambda: credentials.reload(0),
        lambda: credentials.reload(1e6),
    ):
        with pytest.raises(TercetError, match="secret") as error:
            attempt()
        assert "hunter2" not in str(error.value) and OLD not in str(error.value)
    assert credentials.secrets == (OLD,)


def test_a_worker_that_others_can_reach_needs_a_secret():
    assert PoolCredentials.for_server(CredentialSettings(), "::1").admits([])
    with pytest.raises(TercetError, match="needs the pool's secret"):
        PoolCredentials.for_server(CredentialSettings(), "0.0.0.0")


@pytest.mark.parametrize("name", ["ca.crt", "tls.crt", "tls.key"])
@pytest.mark.parametrize("fault", ["missing", "garbage"])
def test_a_bad_certificate_is_named_and_the_last_good_one_stays(tmp_path, name, fault):
    credentials = PoolCredentials(CredentialSettings(tls_dir=mount_certificate(tmp_path, trustme.CA())))
    good = credentials.tls
    (tmp_path / name).unlink() if fault == "missing" else (tmp_path / name).write_text("nothing")
    with pytest.raises(TercetError, match=name):
        credentials.reload(0)
    assert credentials.tls is good


def test_an_intermediate_authority_can_be_the_only_one_in_ca_crt(tmp_path):
    root = trustme.CA()
    ours, sibling = root.create_child_ca(), root.create_child_ca()

    def fault(issuer):
        folder = mount_certificate(tmp_path, issuer, trusted=[ours])
        return PoolCredentials(CredentialSettings(tls_dir=folder, tls_name=POOL_NAME)).tls.fault()

    assert fault(ours) is None
    assert fault(sibling) and fault(root)
