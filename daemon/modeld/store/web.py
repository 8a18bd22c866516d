"""HTTP requests with limits on time and size. Errors say whether a retry can help."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from modeld.store.operation import Unavailable
from modeld.util.errors import InputError, ModeldError, first_line

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 10
_TEMPORARY = (408, 425, 429)  # a retry will not change any other 4xx answer
_DENIED = (401, 403, 407)
_LEAST_BYTES_PER_TIMEOUT = 1024


class NotFound(ModeldError):
    """The source does not have the file, and a retry will not help."""


class WrongContent(NotFound):
    """The source sent something other than the file."""


class AccessDenied(NotFound):
    """The source refuses access. It may still have the file."""


class NetworkSettingError(InputError):
    """The proxy or certificate variables are wrong, so no source can be reached."""


@dataclass(frozen=True)
class Response:
    offset: int
    """Where in the file the body starts."""
    total: int | None
    """The size of the whole file."""
    body: Iterator[bytes]


def redacted(url: str) -> str:
    """The URL without its user name, password and query, which can hold secrets."""
    return re.sub(r"//[^/]*@", "//", url.partition("?")[0])[:200]


def best_error(failures: list[ModeldError]) -> ModeldError:
    """The error to report when every source has failed: a temporary one if any, or else the most specific."""
    kinds = (Unavailable, WrongContent, AccessDenied, ModeldError)
    ranked = (error for kind in kinds for error in failures if isinstance(error, kind))
    return next(ranked, NotFound("no source is configured for it; check the `mirrors` and `repositories` settings"))


def error_for(status: int, message: str) -> ModeldError:
    if status in _DENIED:
        return AccessDenied(message)
    return NotFound(message) if status // 100 == 4 and status not in _TEMPORARY else Unavailable(message)


@cache
def _client() -> "httpx.Client":
    import httpx

    try:
        return httpx.Client(headers={"Accept-Encoding": "identity", "User-Agent": "modeld"})
    except OSError as error:
        name = "SSL_CERT_FILE" if os.environ.get("SSL_CERT_FILE") else "SSL_CERT_DIR"
        reason = f"cannot load the certificates in {name}: {error.strerror}"
        raise NetworkSettingError(f"{reason}; point it at certificates in PEM format, or unset it") from error
    except ImportError as error:
        remedy = "run `pip install 'httpx[socks]'`, or use an http:// proxy"
        raise NetworkSettingError(f"a SOCKS proxy ({_proxy_variables()}) needs an extra package; {remedy}") from error
    except (ValueError, httpx.InvalidURL) as error:  # their text can hold the proxy's password
        remedy = "write a proxy as http://HOST:PORT, and NO_PROXY as host names between commas"
        raise NetworkSettingError(f"a proxy setting is not valid ({_proxy_variables()}); {remedy}") from error


def _proxy_variables() -> str:
    names = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    return ", ".join(sorted(name for name, value in os.environ.items() if value and name.lower() in names))


def _connection_error(url: "httpx.URL", error: Exception) -> ModeldError:
    """Names the certificate or the proxy, if one of them is the cause."""
    from urllib.request import getproxies, proxy_bypass

    import httpx

    source, reason = redacted(str(url)), first_line(error)
    if untrusted := re.search(r"certificate verify failed: ([^(]*)", reason):
        # Temporary, because a device's clock is often wrong until it has been online for a moment.
        remedy = "check the clock, or set SSL_CERT_FILE to your network's CA certificates"
        return Unavailable(f"the certificate of {source} is not trusted ({untrusted[1].strip()}); {remedy}")
    if getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.host):
        denied = isinstance(error, httpx.ProxyError) and reason.startswith(tuple(map(str, _DENIED)))
        message = f"cannot reach {source} through the proxy: {reason}; check {_proxy_variables()}"
        return AccessDenied(message) if denied else Unavailable(message)
    return Unavailable(f"{source}: {reason}")


@contextmanager
def request(url: str, timeout_s: float, headers: Mapping[str, str], post: bytes | None = None) -> Iterator[Response]:
    import httpx

    try:
        method = "POST" if post else "GET"
        pending = _client().build_request(method, url, headers=headers, content=post, timeout=timeout_s)
        for _ in range(_MAX_REDIRECTS):  # httpx would follow them, but reads each one's body however long it is
            with closing(_client().send(pending, stream=True)) as response:
                if response.next_request is None:
                    yield _response(redacted(url), response, timeout_s)
                    return
                pending = response.next_request
        raise Unavailable(f"{redacted(url)} redirects without end")
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise _connection_error(error.request.url, error) from error
    except httpx.TimeoutException as error:
        raise Unavailable(f"{redacted(url)} stalled for {timeout_s:g} s") from error
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError) as error:
        raise NotFound(f"cannot ask {redacted(url)}: {first_line(error)}") from error
    except httpx.HTTPError as error:
        raise Unavailable(f"{redacted(url)}: {first_line(error)}") from error


def read(url: str, timeout_s: float, limit: int, headers: Mapping[str, str] = {}, post: bytes | None = None) -> bytes:
    data = bytearray()
    with request(url, timeout_s, headers, post) as response:
        for block in response.body:
            data += block
            if len(data) > limit:
                raise WrongContent(f"{redacted(url)} sent over {limit} bytes")
    return bytes(data)


def _response(source: str, response: "httpx.Response", timeout_s: float) -> Response:
    status, headers = response.status_code, response.headers
    if status == 416:
        raise WrongContent(f"{source} has a shorter file than expected")
    if status not in (200, 206):
        answer = f"{source} answered {status} {response.reason_phrase[:40]}"
        raise error_for(status, f"{answer}; check {_proxy_variables() or 'the proxy'}" if status == 407 else answer)
    if headers.get("Content-Type", "").startswith("text/html"):
        raise Unavailable(f"{source} sent a web page, as a network does that wants a login")
    body = _with_minimum_rate(source, response.iter_bytes(), timeout_s)
    if status == 200:
        length = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        return Response(0, int(length) if length.isdecimal() else None, body)
    if not (span := re.fullmatch(r"bytes (\d{1,18})-\d+/(?:(\d{1,18})|\*)", headers.get("Content-Range", ""))):
        raise Unavailable(f"{source} sent part of a file without saying which")
    return Response(int(span[1]), int(span[2]) if span[2] else None, body)


def _with_minimum_rate(source: str, blocks: Iterator[bytes], timeout_s: float) -> Iterator[bytes]:
    """Raises if the body arrives too slowly. One byte now and then would never trip the socket's timeout."""
    since_s, count = time.monotonic(), 0
    for block in blocks:
        yield block
        if (count := count + len(block)) >= _LEAST_BYTES_PER_TIMEOUT:
            since_s, count = time.monotonic(), 0
        elif time.monotonic() - since_s > timeout_s:
            raise Unavailable(f"{source} stalled for {timeout_s:g} s")
