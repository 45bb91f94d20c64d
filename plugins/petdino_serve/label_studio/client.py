"""Downloads tasks' images. No request, and so no API key, goes to any origin but Label Studio's."""

import asyncio
import base64
import math
import time
from collections.abc import AsyncGenerator
from http import HTTPStatus

import httpx2

from petdino_core.errors import UsageError
from petdino_serve.image_files import check_content_length
from petdino_serve.limits import Limits, RequestError

_STORAGE_SCHEMES = ("s3", "gs", "azure-blob")
_ACCESS_TOKEN_SECONDS = 60
"""Label Studio's access tokens expire after five minutes by default."""


class LabelStudioClient:
    def __init__(self, url: str, api_key: str) -> None:
        """`api_key` is a personal access token or a legacy token."""
        message = f"--label-studio {url} is not a server's URL; give one such as http://localhost:8080."
        try:
            self._base_url = httpx2.URL(url.rstrip("/") + "/")
        except httpx2.InvalidURL as error:
            raise UsageError(message) from error
        if self._base_url.scheme not in ("http", "https") or not self._base_url.host:
            raise UsageError(message)
        self._api_key = api_key
        self._access_token = ""
        self._refreshed_at = -math.inf
        self._refresh_lock = asyncio.Lock()
        # The hook also runs for each redirect. Without `trust_env`, no proxy from the environment receives the key.
        self._http = httpx2.AsyncClient(
            follow_redirects=True, trust_env=False, timeout=30, event_hooks={"request": [self._check_origin]}
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def stream_image(self, location: str, task_id: int, limits: Limits) -> AsyncGenerator[bytes]:
        """Yield the file that a task's data names by a path, a URL or a cloud storage URI."""
        try:
            url = self._resolve_location(location, task_id)
            headers = {"Authorization": await self._get_authorization()}
            async with self._http.stream("GET", url, headers=headers) as response:
                _check_status(response)
                check_content_length(response.headers, limits)
                async for chunk in response.aiter_bytes():
                    yield chunk
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            message = f"Cannot download {location[:200]!r} from --label-studio {self._base_url}: {error!r}."
            raise RequestError(HTTPStatus.BAD_GATEWAY, message) from error

    def _resolve_location(self, location: str, task_id: int) -> httpx2.URL:
        if location.partition("://")[0] in _STORAGE_SCHEMES:
            encoded_uri = base64.urlsafe_b64encode(location.encode()).decode()
            return self._base_url.join(f"tasks/{task_id}/resolve/").copy_set_param("fileuri", encoded_uri)
        return self._base_url.join(location)

    async def _get_authorization(self) -> str:
        """A personal access token is a JWT that can only be exchanged for short-lived access tokens."""
        if self._api_key.count(".") != 2:
            return f"Token {self._api_key}"
        async with self._refresh_lock:
            if time.monotonic() - self._refreshed_at > _ACCESS_TOKEN_SECONDS:
                url = self._base_url.join("api/token/refresh/")
                response = await self._http.post(url, json={"refresh": self._api_key})
                _check_status(response)
                self._access_token = response.json()["access"]
                self._refreshed_at = time.monotonic()
        return f"Bearer {self._access_token}"

    async def _check_origin(self, request: httpx2.Request) -> None:
        url = request.url
        if (url.scheme, url.netloc) != (self._base_url.scheme, self._base_url.netloc):
            raise RequestError(
                HTTPStatus.FORBIDDEN,
                f"The image is at {url.scheme}://{url.netloc.decode()}, and the server downloads only from "
                f"--label-studio {self._base_url}; upload it there, or turn off its storage's pre-signed URLs.",
            )


def _check_status(response: httpx2.Response) -> None:
    if not response.is_success:
        advice = "; check LABEL_STUDIO_API_KEY" if response.status_code in (401, 403) else ""
        message = f"Label Studio answered {response.status_code} for {response.url}{advice}."
        raise RequestError(HTTPStatus.BAD_GATEWAY, message)
