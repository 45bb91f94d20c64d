"""Downloads from the Hugging Face Hub. A cached file is used without a network request."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import huggingface_hub
lazy from huggingface_hub import errors
lazy from huggingface_hub.utils import httpx, logging

from petdino_core.errors import PetDinoError


class HubError(PetDinoError):
    """The Hub is unreachable, or rejected the request."""


class HubFileNotFoundError(HubError):
    """The repository lacks the file. A mirror gives the same response for a missing repository."""


def download_file(repository: str, filename: str) -> Path:
    """Return the cached path of a file, downloading it if necessary. Transient errors are retried."""
    with _translate_errors(repository):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached)
        # This request only detects an unreachable host, which `hf_hub_download` would retry for over 20 seconds.
        with suppress(errors.HfHubHTTPError, httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, filename))
        return Path(huggingface_hub.hf_hub_download(repository, filename))


def download_model(source: str) -> Path:
    """Return `source` if it is a directory, or download that repository's configuration, weights and tokenizer."""
    if Path(source).is_dir():
        return Path(source)
    download_file(source, "config.json")
    # The weights are downloaded last, so cached weights mean that the optional tokenizer was already requested.
    if not isinstance(huggingface_hub.try_to_load_from_cache(source, "model.safetensors"), str):
        with suppress(HubFileNotFoundError):
            download_file(source, "tokenizer.json")
    return download_file(source, "model.safetensors").parent


def list_files(repository: str) -> list[str]:
    with _translate_errors(repository):
        return huggingface_hub.list_repo_files(repository)


@contextmanager
def _translate_errors(repository: str) -> Iterator[None]:
    """Raise `HubError` in place of the client's exceptions, and suppress its log line for each retry."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except errors.HFValidationError as error:
        raise HubError(f"{repository!r} is neither an existing path nor a valid Hugging Face Hub id.") from error
    except errors.LocalEntryNotFoundError as error:
        raise _describe_error(repository, error.__cause__) from error
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        raise _describe_error(repository, error) from error
    finally:
        logging.set_verbosity(verbosity)


def _describe_error(repository: str, error: BaseException | None) -> HubError:
    match error:
        case errors.GatedRepoError():
            return HubError(f"{repository} is gated: request access on the Hugging Face Hub, and run `hf auth login`.")
        case errors.RepositoryNotFoundError():
            return HubError(f"The Hugging Face Hub has no model {repository}, or it is private.")
        case errors.HfHubHTTPError(response=response) if response.status_code == 404:
            return HubFileNotFoundError(f"The Hugging Face Hub lacks {repository}, or one of its required files.")
        case errors.HfHubHTTPError(response=response):
            status = f"{response.status_code} ({response.reason_phrase})"
            return HubError(f"The Hugging Face Hub answered the request for {repository} with HTTP status {status}.")
        case errors.OfflineModeIsEnabled():
            return HubError(f"{repository} is not cached, and HF_HUB_OFFLINE disables the Hugging Face Hub.")
        case _:
            return HubError(f"Cannot reach {repository} on the Hugging Face Hub.")
