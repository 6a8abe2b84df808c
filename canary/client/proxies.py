"""Chooses a proxy from the environment. NO_PROXY is read as curl reads it."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

import httpx


def proxy_for(url: httpx.URL) -> str | None:
    """Returns the URL of the proxy through which to reach `url`, or None to go directly."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    exemptions = re.findall(r"[^\s,]+", proxies.get("no", ""))
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    if any(_exempts(entry, url.host) for entry in exemptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, host: str) -> bool:
    """Returns whether an entry of NO_PROXY, a network or a domain, covers the host.

    urllib knows no networks, no bare IPv6 addresses, and no lists separated by spaces.
    """
    with suppress(ValueError):
        return ip_address(host) in ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
    return f".{host.rstrip('.')}".endswith(f".{entry.strip('.').lower()}")
