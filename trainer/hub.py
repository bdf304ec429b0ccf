"""Files from the Hugging Face hub, through its own cache."""

import logging
import re
from collections.abc import Sequence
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


def fetched(key: str, name: str, patterns: Sequence[str], choices: str) -> Path:
    """The local folder with those files of the model `name`. The cache is used if the hub cannot be reached.

    `key` is the setting that gave the name, and `choices` says what that may be. Both are for the error.
    """
    if not looks_like_name(name):
        raise UserError(f"{key}: there is no {name}; give {choices}")
    import huggingface_hub

    try:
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
