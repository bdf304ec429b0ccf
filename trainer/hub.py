"""Files from the Hugging Face hub, through its own cache."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError


def looks_like_name(name: str) -> bool:
    """A mistyped path is not worth a request."""
    first = name.partition("/")[0]
    is_file = Path(name).suffix.lower() in (".json", ".txt", ".model", ".safetensors", ".bin")
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_file and not Path(first).exists()


def fetched(key: str, name: str, patterns: Sequence[str], choices: str) -> Path:
    """The local folder with those files of the model `name`. The cache is used if the hub cannot be reached."""
    if not looks_like_name(name):
        raise UserError(f"{key}: there is no {name}; give {choices}")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # from the hub, its HTTP client or the cache
        if folder := cached_folder(name, patterns[0]):  # it may lack a file that an earlier release did not ask for
            logging.getLogger(__name__).warning(f"The hub did not answer, so {name} is taken as it is in the cache")
            return folder
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: {name} is not here, and the hub did not give it ({cause}); give {choices}") from None


def cached_folder(name: str, file: str) -> Path | None:
    """The folder that holds that file of a model, if it has been downloaded."""
    import huggingface_hub

    found = huggingface_hub.try_to_load_from_cache(name, file) if looks_like_name(name) else None
    return Path(found).parent if isinstance(found, str) else None
