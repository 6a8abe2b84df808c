"""Proxies with a certificate of their own, and addresses that need brackets."""

import ssl

import pytest
import trustme
from support.mock import Call

import canary


def test_a_private_ca_holds_for_an_https_proxy(mock, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    proxy, target = mock(tls=context), mock()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert canary.scan(target.url, lengths=[300], ca_cert="ca.pem").verdict == "clean"
    assert "certificate is not trusted" in str(canary.scan(target.url, lengths=[300]))


@pytest.mark.parametrize(
    ("scheme", "asked"), [("http", "http://[::1]:9/v1/chat/completions"), ("https", "[::1]:9")]
)
def test_a_proxy_is_given_an_ipv6_address_in_brackets(mock, monkeypatch, scheme, asked):
    def refuse_a_tunnel(call):
        call.server.calls.append(call)
        call.reply(403, "")

    monkeypatch.setattr(Call, "do_CONNECT", refuse_a_tunnel, raising=False)
    monkeypatch.setenv("ALL_PROXY", (proxy := mock()).url)
    canary.scan(f"{scheme}://[::1]:9/v1", lengths=[300])
    assert {call.path for call in proxy.calls} == {asked}
