"""Files from the Hugging Face hub, through its own cache."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # MODEL, or OWNER/MODEL
_FILE_EXTENSIONS = (".json", ".txt", ".model", ".safetensors", ".bin")
_log = logging.getLogger(__name__)


def looks_like_name(name: str) -> bool:
    """Whether this could be a name on the hub, and not a mistyped path, which is not worth a request."""
    if not _NAME.fullmatch(name) or Path(name).suffix.lower() in _FILE_EXTENSIONS:
        return False
    first_part = name.partition("/")[0]
    return not Path(first_part).exists()


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """The hub's client draws one for each call, even if every file is in its cache already."""
    from huggingface_hub import utils

    were_off = utils.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # it warns if the user's own variable overrules this
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            utils.enable_progress_bars()


def _say_if_weights_are_new(name: str, patterns: Sequence[str]) -> None:
    """A model's weights take a while to come, so they get one line, unless the cache has them."""
    folder = cached_folder(name, "config.json")
    are_cached = folder is not None and any(folder.glob("*.safetensors"))
    if any(pattern.endswith(".safetensors") for pattern in patterns) and not are_cached:
        _log.warning(f"Downloading the weights of {name} from the hub")


def fetched(key: str, name: str, patterns: Sequence[str], choices: str) -> Path:
    """The local folder with those files of the model `name`. The cache is used if the hub cannot be reached.

    `key` is the setting that gave the name, and `choices` says what that may be. Both are for the error.
    """
    if not looks_like_name(name):
        raise UserError(f"{key}: there is no {name}; give {choices}")
    import huggingface_hub

    try:
        with _without_progress_bars():
            _say_if_weights_are_new(name, patterns)
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # from the hub, its HTTP client or the cache
        if folder := cached_folder(name, patterns[0]):  # it may lack a file that an earlier release did not ask for
            _log.warning(f"The hub did not answer, so {name} is taken as it is in the cache")
            return folder
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: {name} is not here, and the hub did not give it ({cause}); give {choices}") from None


def cached_folder(name: str, file: str) -> Path | None:
    """The folder that holds that file of a model, if it has been downloaded."""
    import huggingface_hub

    if not looks_like_name(name):
        return None
    path = huggingface_hub.try_to_load_from_cache(name, file)
    return Path(path).parent if isinstance(path, str) else None
