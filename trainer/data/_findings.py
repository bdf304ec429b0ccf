"""What tokenizing found out about a source, that its user should know."""

from typing import Any

from ..tokenizer import END


def warnings_of(name: str, manifest: dict[str, Any]) -> list[str]:
    warnings = []
    if unknown := manifest.get("unknown_tokens"):
        warnings.append(f"the tokenizer turns {unknown:,} pieces of {name} into its unknown token, losing their text.")
    if lost := manifest.get("lost_characters"):
        warnings.append(f"the tokenizer drops {lost:,} characters of {name}, which it has no token for. Use another.")
    if replaced := manifest.get("replaced_characters"):
        warnings.append(f"{replaced:,} bad characters of {name} were replaced. If that is many, see data.encoding.")
    if manifest.get("separators", 0) > 1:
        warnings.append(
            f"{name} has {END} in its text {manifest['separators']:,} times, where it is only text. If it ends "
            f"documents, use 'data.document_separator={END}'."
        )
    if len({column.strip().lower() for column in manifest.get("columns", ())}) > 1:
        warnings.append(f"the files of {name} are read from different columns: {', '.join(manifest['columns'])}.")
    if manifest.get("end_tokens") == 0:
        warnings.append(
            f"none of the {manifest['checked_tokens']:,} tokens that were checked in {name} is the end token. Its "
            "documents run together, or it was made with another data.tokenizer or data.end_token."
        )
    return warnings
