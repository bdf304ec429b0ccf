"""What a study stores of its request, and that request again for `resume`, with the user's changes."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ....trainer.config import Config, Trait, flatten, keys_with, parse
from ...config.changes import overridden
from ...config.compose import Section, compose
from ...config.request import Request, override_values
from ...runs.new_folder import runs_root
from ...stored.study_folder import StudyFolder
from ..kinds import KINDS


def request_of(config: Config, settings: Any) -> dict[str, Any]:
    """What `resume` starts the study with, from any folder and whatever has become of the user's config files."""
    named = config.run.dir and str(Path(config.run.dir).expanduser().absolute())
    run = replace(config.run, root=str(runs_root(config)), dir=named)
    attached = replace(config, run=run, launch=replace(config.launch, detach=False))
    return {"config": asdict(attached), "settings": asdict(settings)}


class ResumedRequest:
    """A study's stored request. The overrides may change its own sections, and how its trials are run."""

    def __init__(self, study: StudyFolder, overrides: tuple[str, ...]) -> None:
        saved = study.saved()
        kind = KINDS[saved["kind"]]
        self.stored = saved["request"]
        sections = {kind.section, *kind.borrows}.intersection(other.section for other in KINDS.values())
        own = Request(tuple(word for word in overrides if word.partition(".")[0] in sections))
        values = flatten(compose(own))
        self.changes = {key: values[key] for key in own.keys() & values.keys()}  # to its sections, by dotted key
        self.changes[f"{kind.section}.dir"] = str(study.path)

        others = override_values(tuple(word for word in overrides if word not in own.overrides))
        config = parse(Config, self.stored["config"])
        self.config = overridden(config, others, keys_with(Trait.INCIDENTAL), "on a study's resume")

    def section(self, name: str, kind: type[Section], stored: dict[str, Any] | None = None) -> Section:
        """That section with the changes. By default, its stored values are the study's own settings."""
        prefix = f"{name}."
        changes = {key.removeprefix(prefix): value for key, value in self.changes.items() if key.startswith(prefix)}
        return parse(kind, (stored or self.stored["settings"]) | changes, prefix)
