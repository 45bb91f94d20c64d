"""Starts a real Label Studio on loopback, with everything that would contact another host turned off."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress

import httpx2
from servers import make_client, wait_until

from petdino_cli.listener import create_listener

EMAIL = "test@example.com"
PASSWORD = "label-studio-test"
PRIVATE_SUBNETS = "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,169.254.0.0/16,fc00::/7,fe80::/10"
OFFLINE_SETTINGS = {
    "LABEL_STUDIO_COLLECT_ANALYTICS": "false",
    "LABEL_STUDIO_SENTRY_DSN": "",
    "LABEL_STUDIO_FRONTEND_SENTRY_DSN": "",
    "LABEL_STUDIO_LATEST_VERSION_CHECK": "false",
    "LABEL_STUDIO_FEATURE_FLAGS_OFFLINE": "true",
}


@contextmanager
def start_label_studio(executable, directory, document_root):
    """Yield an HTTP client that is logged in. On exit, check that the server tried to reach no other host."""
    with create_listener(0) as listener:
        port = listener.getsockname()[1]
    with create_listener(0) as proxy, (directory / "server.log").open("w") as log:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"  # It forwards nothing.
        environment = OFFLINE_SETTINGS | {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "http_proxy": proxy_url,
            "https_proxy": proxy_url,
            "no_proxy": "127.0.0.1",
            "LABEL_STUDIO_USE_DEFAULT_BANNED_SUBNETS": "false",  # They include the back end's loopback address.
            "LABEL_STUDIO_USER_ADDITIONAL_BANNED_SUBNETS": PRIVATE_SUBNETS,
            "LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED": "true",
            "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT": str(document_root),
        }
        command = [executable, "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)]
        command += ["--data-dir", directory / "data", "--username", EMAIL, "--password", PASSWORD]
        with (
            subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log) as process,
            make_client(f"http://127.0.0.1:{port}") as client,
        ):

            def is_ready():
                assert process.poll() is None, f"Label Studio exited; see {log.name}"
                with suppress(httpx2.TransportError):
                    return client.get("/health").is_success

            try:
                wait_until(is_ready, timeout=900, interval=1)
                log_in(client)
                yield client
            finally:
                process.terminate()
        proxy.setblocking(False)
        with suppress(BlockingIOError):
            raise AssertionError(f"Label Studio sent a request to another host: {proxy.accept()[0].recv(200)}")


def log_in(client):
    csrf_token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', client.get("/user/login/").text)[1]
    form = {"email": EMAIL, "password": PASSWORD, "csrfmiddlewaretoken": csrf_token}
    assert client.post("/user/login/", data=form).is_redirect


@contextmanager
def open_page(browser, client):
    """Yield a page in the client's session that can load only from Label Studio."""
    origin = str(client.base_url).rstrip("/")

    def filter_request(route):
        url = route.request.url
        if url.startswith(f"{origin}/") and "heidi-tips" not in url:  # The server would download these from GitHub.
            route.continue_()
        else:
            route.abort()

    with browser.new_context(
        base_url=origin, viewport={"width": 1400, "height": 900}, service_workers="block"
    ) as context:
        context.route("**/*", filter_request)
        context.add_cookies([{"name": name, "value": value, "url": origin} for name, value in client.cookies.items()])
        context.set_default_timeout(180_000)
        yield context.new_page()
