"""The runs and studies under one folder, indexed. Only what is found by walking it can be asked for."""

import json
from collections import OrderedDict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ...trainer.config import Config, flatten
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import NAME as LINEAGE
from ...trainer.run.lines import Row
from ..health.history import History
from ..jobs.overview import overviews
from ..stored.ancestry import parent_of, was_studied
from ..stored.comparable import measure_of
from ..stored.find import DAMAGE, walk
from ..stored.study_folder import StudyFolder, has_finished
from ..studies.base.trial_table import with_what_varies
from ..studies.base.view import answer_view, details_view, targets_in_words
from ..studies.control import progress_in_words, study_standing
from ..studies.kinds import KINDS
from ..views import charts
from ..views.series import Series
from .branch_gain import branch_gain
from .check_view import check_view, checks_in
from .run_verdict import responses, verdict
from .study_progress import Work, progress_facts

View = dict[str, Any]
MOST_COMPARED = 24
# The files that a view is made of. config.yaml comes first, which `Library._config` counts on.
_READ = ("config.yaml", "summary.json", "job.json", "metrics.jsonl", "events.jsonl", "study.json", LINEAGE)
_MOST_ROWS = 5_000_000  # held in memory, at about 250 bytes each
_MOST_EVENTS = 500


class NotFoundError(LookupError):
    """The page asked for a run or a study that is not in the library."""


class _Stamp(NamedTuple):
    """What tells that a file has changed."""

    name: str
    inode: int
    size: int
    modified_ns: int
    is_link: bool


def _stamps(folder: Path) -> list[_Stamp]:
    stamps = []
    for name in _READ:
        with suppress(OSError):
            status = (folder / name).lstat()
            stamps.append(_Stamp(name, status.st_ino, status.st_size, status.st_mtime_ns, (folder / name).is_symlink()))
    return stamps


def _path_of(paths: dict[str, Path], name: str) -> Path:
    """The folder of that name among `paths`, if it is there and safe to read."""
    if name not in paths:
        raise NotFoundError(f"There is no {name} here.")
    if links := [stamp.name for stamp in _stamps(paths[name]) if stamp.is_link]:
        raise UserError(f"{links[0]} is a link, and links are not followed")
    return paths[name]


def _event_views(events: list[Row], indices: list[int]) -> list[View]:
    """Those events, each with its index, and a spike with what was done about it."""
    views = []
    for index in indices:
        done = responses(events, index) if events[index]["kind"] == "spike" else []
        views.append({**events[index], "index": index, "done": done})
    return views


def _parent_or_none(run: RunFolder) -> RunFolder | None:
    try:
        return parent_of(run)
    except DAMAGE:
        return None


class Library:
    """The JSON views that the page draws, with caches of what they are read from. Not for several threads at once.

    `chosen` narrows it to those folders, wherever they are.
    """

    def __init__(self, root: Path, chosen: list[Path] | None = None) -> None:
        self.root = root
        self._chosen = chosen or [root]
        self._studies: list[Path] = []  # as of the last walk
        # The first two caches keep, beside each value, the stamps of the files that it was read from.
        self._listed: dict[Path, tuple[Any, View]] = {}
        self._configs: dict[Path, tuple[list[_Stamp], Config]] = {}
        self._series: OrderedDict[Path, Series] = OrderedDict()  # the least recently used first

    def _walk(self) -> list[Path]:
        """Look for runs and studies afresh. Returns the runs, and keeps the studies."""
        walked = [entry for top in self._chosen for entry in walk(top)]
        self._studies = [path for path, is_run in walked if not is_run]
        return [path for path, is_run in walked if is_run]

    def _by_name(self, paths: list[Path]) -> dict[str, Path]:
        return {path.name if path == self.root else str(path.relative_to(self.root)): path for path in paths}

    def _run_paths(self) -> dict[str, Path]:
        return self._by_name(self._walk())

    def _study_paths(self) -> dict[str, Path]:
        self._walk()
        return self._by_name(self._studies)

    def _check_paths(self, runs: dict[str, Path]) -> dict[str, Path]:
        """The checks beside any of those runs, or in a folder that was chosen."""
        folders = {*self._chosen, *(run.parent for run in runs.values() if run not in self._chosen)}
        return self._by_name([path for folder in sorted(folders) for path in checks_in(folder)])

    def _config(self, folder: RunFolder) -> Config:
        stamp = _stamps(folder.path)[:1]
        if folder.path in self._configs:
            cached_stamp, config = self._configs[folder.path]
            if cached_stamp == stamp:
                return config
        config = folder.config()
        self._configs[folder.path] = stamp, config
        return config

    def _metrics(self, path: Path) -> Series:
        series = self._series.pop(path, None) or Series(RunFolder(path))
        self._series[path] = series.refresh()
        while len(self._series) > 1 and sum(cached.count for cached in self._series.values()) > _MOST_ROWS:
            self._series.popitem(last=False)
        return series

    def _overviews(self, paths: dict[str, Path]) -> list[View]:
        """An overview of each of those runs, newest first. One with no job is read again only when files change."""
        study_stamps = [_stamps(study) for study in self._studies]  # a study's measurement enters a run's verdict
        stale = {}
        for name, path in paths.items():
            stamps = _stamps(path)
            cached_stamps, run = self._listed.get(path, (None, {}))
            if any(stamp.is_link for stamp in stamps):
                run = {
                    "name": name,
                    "state": "damaged",
                    "health": "unknown",
                    "last_event": "it holds links",
                    "updated": 0,
                }
                self._listed[path] = None, run
            elif cached_stamps != [stamps, study_stamps] or run.get("alive"):
                stale[path] = stamps
        for run in overviews(self.root, list(stale), self._config):
            path = Path(run["dir"])
            self._listed[path] = [stale[path], study_stamps], run
        return sorted((self._listed[path][1] for path in paths.values()), key=lambda run: -run["updated"])

    def index(self) -> View:
        """The list of all runs and studies."""
        runs = self._run_paths()
        checks = self._check_paths(runs)
        paths = self._study_paths() | checks
        studies = []
        for name in paths:
            try:
                path = _path_of(paths, name)
                study = check_view(path) if name in checks else self._study_heading(StudyFolder(path))
                studies.append({"name": name, **study, "finding": study["finding"][0]})
            except DAMAGE as error:
                studies.append({"name": name, "kind": "damaged", "state": "damaged", "finding": str(error)})
        return {"root": str(self.root), "runs": self._overviews(runs), "studies": studies}

    def version(self, names: list[str]) -> str:
        """A string that changes whenever a view of those runs would."""
        paths = self._run_paths()
        chosen = {name: paths[name] for name in names if name in paths}
        runs = self._overviews(chosen)
        states = [[run["state"], run.get("verdict"), run.get("seconds_left") is None] for run in runs]
        stamps = [_stamps(path) for path in (*chosen.values(), *self._studies)]
        return json.dumps([states, len(paths), stamps])

    def run(self, name: str, axis: charts.Axis = "step", span: charts.Span = None) -> View:
        """All that the page shows of one run."""
        path = _path_of(self._run_paths(), name)
        folder = RunFolder(path)
        [run] = self._overviews({name: path})
        config = self._config(folder)
        series = self._metrics(path)
        summary = folder.summary()

        listable = [index for index, event in enumerate(series.events) if event["kind"] != "skip"]
        events = _event_views(series.events, listable[-_MOST_EVENTS:])
        earlier_events = len(listable) - len(events)
        killed = History(folder).missing_kill_event() if run["state"] == "failed" else None
        if killed:
            events.append({**killed, "index": len(series.events), "done": []})
        return {
            "run": {
                **run,
                "prompt": summary.get("prompt"),
                "sample": summary.get("sample"),
                "mfu": series.last("perf/mfu"),
                "parameters": config.model.parameters,
            },
            "family": self._family(path, run),
            "gain": series.lineage and branch_gain(series.lineage, History(folder), run["state"] == "finished"),
            "verdict": verdict(run, series, config, self._studies),
            "charts": charts.of_run(series, config, axis, span),
            "events": events,
            "earlier_events": earlier_events,
            "config": flatten(asdict(config)),
        }

    def _family(self, path: Path, run: View) -> View:
        """The names of the run's parent, its branches and the study that it is the target of, if they are here."""
        folder = RunFolder(path)
        names = {RunFolder(other): name for name, other in self._run_paths().items()}
        parent = _parent_or_none(folder) if run.get("parent") else None
        branches = {
            name: other.path
            for other, name in names.items()
            if (other.path / LINEAGE).exists() and _parent_or_none(other) == folder
        }
        studies = self._study_paths()
        return {
            "parent": names.get(parent) if parent else None,
            "branches": [
                {"name": branch["name"], "step": branch.get("parent_step")} for branch in self._overviews(branches)
            ],
            "study": next((name for name, study in studies.items() if StudyFolder(study).owns(folder)), None),
        }

    def comparison(self, names: list[str], axis: charts.Axis = "step", span: charts.Span = None) -> View:
        """Those runs' curves on shared charts, and their settings."""
        if not 0 < len(names) <= MOST_COMPARED:
            raise UserError(f"compare 1 to {MOST_COMPARED} runs")
        paths = self._run_paths()
        series, configs, measures, damaged = {}, {}, {}, {}
        for name in names:
            try:
                path = _path_of(paths, name)
                settings = flatten(asdict(self._config(RunFolder(path))))
                series[name] = self._metrics(path)
                configs[name] = settings
                with suppress(*DAMAGE):
                    step = RunFolder(path).summary().get("val_step")
                    measures[name] = {"of": measure_of(RunFolder(path)), "step": step}
            except (*DAMAGE, NotFoundError) as error:
                damaged[name] = str(error)
        drawn = charts.overlaid(series, axis, span) if series else []
        runs = self._overviews({name: paths[name] for name in series})
        return {"charts": drawn, "configs": configs, "measures": measures, "damaged": damaged, "runs": runs}

    def _study_heading(self, study: StudyFolder) -> View:
        """A study's state, its report or else how far it has come, and the command to type next."""
        standing = study_standing(study)
        saved = study.saved()
        nothing: View = {"table": None, "facts": {}, "answered": False}
        if standing["state"] != "finished":
            return standing | nothing | {"finding": progress_in_words(standing)}
        if not saved.get("result") or saved["kind"] not in KINDS:  # as a later release's kind is not
            return standing | nothing | {"finding": ["Finished."], "command": None}
        return standing | answer_view(saved["kind"], saved["result"])

    def study(self, name: str, narrow: bool = False) -> View:
        """All that the page shows of one study. `narrow` lays its figure out for a small screen."""
        runs = self._run_paths()
        checks = self._check_paths(runs)
        if name in checks:
            return check_view(_path_of(checks, name))
        study = StudyFolder(_path_of(self._study_paths(), name))
        trials = {trial: path for trial, path in runs.items() if path.parent == study.path}

        def trial_called(own_name: str) -> RunFolder:
            return RunFolder(_path_of({path.name: path for path in trials.values()}, own_name))

        saved = study.saved()
        view: View = {"figure": None}
        if has_finished(saved) and saved["kind"] in KINDS:
            view = details_view(study, saved["kind"], saved["result"], trial_called, narrow)
        view |= self._study_heading(study)
        listed = self._overviews(trials)
        if view["state"] != "finished":
            work = [self._work_of(run) for run in listed if run["state"] != "damaged"]
            view["progress"] = progress_facts(view, saved.get("budget") or {}, work)
        studied = Path(saved.get("result", {}).get("run") or "").name
        namesakes = {run: RunFolder(path) for run, path in runs.items() if path.name == studied}
        targets = study.targets()
        return view | {
            "parent": next((run for run, folder in namesakes.items() if was_studied(folder, study)), None),
            "trained": [run for run, path in runs.items() if RunFolder(path) in targets],
            "targets_in_words": targets_in_words(study),
            "runs": with_what_varies(listed, self._config),
        }

    def _work_of(self, trial: View) -> Work:
        config = self._config(RunFolder(Path(trial["dir"])))
        per_token = config.model.flops_per_token
        return Work(
            flops=trial["tokens"] * per_token,
            planned_flops=config.train.steps * config.batch_tokens * per_token,
            flops_per_s=trial["tokens_per_s"] and trial["tokens_per_s"] * per_token,
            is_running=trial["state"] == "running",
        )
