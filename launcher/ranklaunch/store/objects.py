"""Object stores through fsspec: s3://, obs:// and plain folders."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from ranklaunch.errors import InputError, LaunchError

_STALL_SECONDS = 15
_DELETIONS_AT_ONCE = 8
INSTALL_S3 = 'Install it with `pip install ".[s3]"` in a clone of ranklaunch, or `pip install s3fs`.'


class StoreUnavailable(LaunchError):
    """It may answer later."""

    kind = "storage"


class Location:
    """A folder or a file in a store."""

    def __init__(self, url: str, env: Mapping[str, str]) -> None:
        import fsspec

        self.url = url.rstrip("/")
        scheme, _, path = self.url.rpartition("://")
        self.path = path
        self.is_bucket = scheme in ("s3", "obs")
        self._endpoint = ""
        if not self.is_bucket:
            self.fs = fsspec.filesystem("file", auto_mkdir=True)
            return
        try:
            import s3fs
        except ImportError:
            raise InputError(f"{url} needs the package s3fs. {INSTALL_S3}") from None
        options = s3_options(scheme, env)
        self._endpoint = options["endpoint_url"] or "https://s3.amazonaws.com"
        self.fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
        self.fs.retries = 1  # our callers know better whether to wait

    def check_writable(self) -> None:
        probe = f"{self.path}/.ranklaunch-probe"
        with self.explained("write to"):
            if self.is_bucket:  # some stores would make a misspelt bucket on the first upload
                with contextlib.suppress(PermissionError):
                    self.fs.call_s3("head_bucket", Bucket=self.path.partition("/")[0])
            self.fs.pipe_file(probe, b"")
            with contextlib.suppress(FileNotFoundError):  # another job may have probed too
                self.fs.rm_file(probe)

    def check_exists(self) -> None:
        with self.explained("read"):
            self.fs.info(self.path)

    def files(self) -> dict[str, dict[str, Any]]:
        """Details by relative name, which is empty if the location is itself a file."""
        found = (
            self.fs.find(self.path, detail=True) if self._is_amazons_or_a_folder else self._objects(self.path)
        )
        return {path[len(self.path) + 1 :]: info for path, info in found.items() if not path.endswith("/")}

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""
        path = f"{self.path}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if self._is_amazons_or_a_folder:
                self.fs.rm(path, recursive=True)
                return
            # One by one: OBS refuses to delete several without a Content-MD5, which clients do not send.
            paths = sorted(self._objects(path), reverse=True)
            with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as pool:
                list(pool.map(self._delete, (one for one in paths if not one.endswith("/"))))
            for folder in (one for one in paths if one.endswith("/")):  # a parallel file system has real ones
                self._delete(folder)

    @property
    def _is_amazons_or_a_folder(self) -> bool:
        return not self.is_bucket or (urlsplit(self._endpoint).hostname or "").endswith(".amazonaws.com")

    def _delete(self, path: str) -> None:
        bucket, _, key = path.partition("/")
        self.fs.call_s3("delete_object", Bucket=bucket, Key=key)

    def _objects(self, path: str) -> dict[str, dict[str, Any]]:
        """Those below it, or else it alone. OBS's parallel file system pages only this older listing."""
        (bucket, _, key), found, marker = path.partition("/"), {}, ""
        while True:
            page = self.fs.call_s3("list_objects", Bucket=bucket, Prefix=f"{key}/".lstrip("/"), Marker=marker)
            for entry in page.get("Contents", ()):
                found[f"{bucket}/{entry['Key']}"] = {"size": entry["Size"], "ETag": entry.get("ETag")}
            if not page.get("IsTruncated"):
                break
            marker = page.get("NextMarker") or page["Contents"][-1]["Key"]
        with contextlib.suppress(FileNotFoundError):
            if not found and key and (info := self.fs.info(path))["type"] == "file":
                found[path] = info
        return found

    @contextlib.contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except LaunchError:
            raise
        except FileNotFoundError:
            what = "the bucket or the path" if self.is_bucket else "it"
            message = f"cannot {doing} {self.url}: {what} does not exist. Create it, or correct the name."
            raise InputError(naming_proxy(message, self._endpoint)) from None
        except Exception as error:  # botocore's errors have no base in common with OSError
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            settings = (
                "the endpoint, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                if self.is_bucket
                else "the folder"
            )
            message = f"cannot {doing} {self.url}: {reason}. Check {settings}."
            raise StoreUnavailable(naming_proxy(message, self._endpoint)) from None


def s3_options(scheme: str, env: Mapping[str, str]) -> dict[str, Any]:
    names = ("OBS_ENDPOINT", "S3_ENDPOINT") if scheme == "obs" else ()
    endpoint = next(
        filter(None, map(env.get, (*names, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT"))), None
    )
    if scheme == "obs" and not endpoint:
        raise InputError(
            "obs:// needs an endpoint. Set OBS_ENDPOINT, as in https://obs.REGION.myhuaweicloud.com."
        )
    if endpoint and "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    config: dict[str, Any] = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}
    # Stores other than Amazon's refuse the checksums that newer clients send by default.
    config |= dict.fromkeys(("request_checksum_calculation", "response_checksum_validation"), "when_required")
    config["connector_args"] = {"socket_factory": _impatient_socket}
    try:
        host = urlsplit(endpoint or "").hostname or ""
    except ValueError as error:
        raise InputError(
            f"the store's endpoint is no URL ({error}). Write it as https://HOST:PORT."
        ) from None
    if (scheme == "obs" or host.endswith(".myhuaweicloud.com")) and not _is_address(host):
        # OBS takes path style for listing, and not for uploads.
        config["s3"] = {"addressing_style": "virtual"}
    if _is_loopback(host):
        config["proxies"] = {}
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    return {
        "endpoint_url": endpoint,
        "key": env.get("AWS_ACCESS_KEY_ID"),
        "secret": env.get("AWS_SECRET_ACCESS_KEY"),
        "token": env.get("AWS_SESSION_TOKEN"),
        "client_kwargs": {"region_name": region} if region else {},
        "config_kwargs": config,
    }


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for a URL. None for loopback, which no proxy can reach."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    if _is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


def naming_proxy(message: str, url: str) -> str:
    """An error about `url`, with the proxy that may be its cause. Libraries can quote the proxy's login."""
    if not (proxy := proxy_for(url)):
        return message
    login, at, place = proxy.split("://", 1)[-1].rpartition("@")
    return (
        f"{message.replace(login + at, '')} The request went by way of the proxy {place}; "
        f"to connect directly, add {urlsplit(url).hostname} to no_proxy."
    )


def _is_loopback(host: str) -> bool:
    try:
        # inet_aton reads short forms such as 127.1, as a connection does.
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # a connection to 0.0.0.0 goes to loopback


def _impatient_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """The client's own limits do not cover an upload that stalls, which TCP would try for 15 minutes."""
    made = socket.socket(*address_info[:3])
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)
    return made


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
