"""The limits on requests, and the error that carries an HTTP status."""

from dataclasses import dataclass
from http import HTTPStatus

from petdino_core.errors import PetDinoError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_megabytes: int = 64
    """The size of an image file."""
    max_megapixels: int = 64
    max_tiles: int = 256
    """The number of tiles in one image."""
    max_queue: int = 64
    """The number of images that are being received, waiting or being processed."""
    max_names: int = 256
    max_name_length: int = 100
    """In characters."""
    max_boxes: int = 100
    """The number of example boxes and negatives in one request."""
    transfer_timeout: float = 60
    """The seconds in which an image must be received."""


class RequestError(PetDinoError):
    """Rejects a request with `status`. Any other `PetDinoError` gives 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_limit(value: float, limit: float, subject: str, unit: str, option: str = "") -> None:
    """`option` is the server's option that raises the limit."""
    if value > limit:
        advice = f", or restart the server with a larger {option}" if option else ""
        message = f"{subject} has more than the limit of {limit:,} {unit}; send fewer{advice}."
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)
