"""The studio's address and access token. Loopback excludes other machines; the token excludes other accounts."""

import secrets
import socket
from pathlib import Path

DEFAULT_PORT = 8642


def load_token(work_directory: Path) -> str:
    """Return the token, creating it on first use. It is stored so that an open page can reconnect after a restart."""
    path = work_directory / "token"
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(secrets.token_hex(24))
    return path.read_text().strip()


def format_url(listener: socket.socket, token: str | None) -> str:
    query = f"?token={token}" if token else ""
    return f"http://127.0.0.1:{listener.getsockname()[1]}/{query}"
