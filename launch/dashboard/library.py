"""The runs and studies under one folder, indexed. Only what is found by walking it can be asked for."""

import json
from collections import OrderedDict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...trainer.config import Config, flatten
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import NAME as LINEAGE
from ..health.history import History
from ..jobs.overview import overviews
from ..stored.ancestry import parent_of, was_studied
from ..stored.find import DAMAGE, walk
from ..stored.study_folder import StudyFolder, has_finished
from ..studies.base.figures import study_figure
from ..studies.base.report import report_of
from ..studies.control import progress_in_words, study_standing
from ..studies.kinds import KINDS
from ..views import charts
from ..views.series import Series
from .run_verdict import responses, verdict

View = dict[str, Any]
MOST_COMPARED = 24
_READ = ("config.yaml", "summary.json", "job.json", "metrics.jsonl", "events.jsonl", "study.json", LINEAGE)
_MOST_ROWS = 5_000_000  # held in memory, at about 250 bytes each
_MOST_EVENTS = 500


class NotFoundError(LookupError):
    pass


def _stamps(path: Path) -> list[Any]:
    stamps: list[Any] = []
    for name in _READ:
        with suppress(OSError):
            found = (path / name).lstat()
            stamps.append((name, found.st_ino, found.st_size, found.st_mtime_ns, (path / name).is_symlink()))
    return stamps


def _parent_or_none(run: RunFolder) -> RunFolder | None:
    try:
        return parent_of(run)
    except DAMAGE:
        return None


class Library:
    """`chosen` narrows it to those folders, wherever they are. Not for several threads at once."""

    def __init__(self, root: Path, chosen: list[Path] | None = None) -> None:
        self.root, self._chosen = root, chosen or [root]
        self._listed: dict[Path, tuple[Any, View]] = {}
        self._configs: dict[Path, tuple[Any, Config]] = {}
        self._studies: list[Path] = []
        self._series: OrderedDict[Path, Series] = OrderedDict()

    def _found(self, runs: bool) -> dict[str, Path]:
        walked = [found for top in self._chosen for found in walk(top)]
        self._studies = [path for path, is_run in walked if not is_run]
        paths = (path for path, is_run in walked if is_run == runs)
        return {path.name if path == self.root else str(path.relative_to(self.root)): path for path in paths}

    def _path(self, found: dict[str, Path], name: str) -> Path:
        if name not in found:
            raise NotFoundError(f"There is no {name} here.")
        if links := [stamp[0] for stamp in _stamps(found[name]) if stamp[-1]]:
            raise UserError(f"{links[0]} is a link, and links are not followed")
        return found[name]

    def _config(self, folder: RunFolder) -> Config:
        stamp = _stamps(folder.path)[:1]
        if self._configs.get(folder.path, (None,))[0] != stamp:
            self._configs[folder.path] = stamp, folder.config()
        return self._configs[folder.path][1]

    def _metrics(self, path: Path) -> Series:
        self._series[path] = series = (self._series.pop(path, None) or Series(RunFolder(path))).refresh()
        while len(self._series) > 1 and sum(one.count for one in self._series.values()) > _MOST_ROWS:
            self._series.popitem(last=False)
        return series

    def _overviews(self, found: dict[str, Path]) -> list[View]:
        """A run with no job is read again only when its files change."""
        stale, studies = {}, [*map(_stamps, self._studies)]  # a study's measurement enters a run's verdict
        for name, path in found.items():
            stamps, (known, run) = _stamps(path), self._listed.get(path, (None, {}))
            if any(stamp[-1] for stamp in stamps):
                self._listed[path] = (
                    None,
                    {
                        "name": name,
                        "state": "damaged",
                        "health": "unknown",
                        "last_event": "it holds links",
                        "updated": 0,
                    },
                )
            elif known != [stamps, studies] or run.get("alive"):
                stale[str(path)] = stamps
        for run in overviews(self.root, [Path(path) for path in stale], self._config):
            self._listed[Path(run["dir"])] = [stale[run["dir"]], studies], run
        return sorted((self._listed[path][1] for path in found.values()), key=lambda run: -run["updated"])

    def index(self) -> View:
        studies = []
        for name in (found := self._found(runs=False)):
            try:
                study = self._study_heading(StudyFolder(self._path(found, name)))
                studies.append({"name": name, **study, "finding": study["finding"][0]})
            except DAMAGE as error:
                studies.append({"name": name, "kind": "damaged", "state": "damaged", "finding": str(error)})
        return {"root": str(self.root), "runs": self._overviews(self._found(runs=True)), "studies": studies}

    def version(self, names: list[str]) -> str:
        """It changes whenever a view of those runs would."""
        found = self._found(runs=True)
        chosen = {name: found[name] for name in names if name in found}
        states = [
            [run["state"], run.get("verdict"), run.get("seconds_left") is None] for run in self._overviews(chosen)
        ]
        return json.dumps([states, len(found), [*map(_stamps, (*chosen.values(), *self._studies))]])

    def run(self, name: str, axis: charts.Axis = "step", span: charts.Span = None) -> View:
        path = self._path(self._found(runs=True), name)
        (run,), config, series = self._overviews({name: path}), self._config(RunFolder(path)), self._metrics(path)
        summary = RunFolder(path).summary()
        shown = [index for index, event in enumerate(series.events) if event["kind"] != "skip"]
        killed = History(RunFolder(path)).kill() if run["state"] == "failed" else None
        events = [
            {
                **series.events[i],
                "index": i,
                "done": responses(series.events, i) if series.events[i]["kind"] == "spike" else [],
            }
            for i in shown[-_MOST_EVENTS:]
        ]
        return {
            "run": run
            | {key: summary.get(key) for key in ("prompt", "sample")}
            | {"mfu": series.last("perf/mfu"), "parameters": config.model.parameters},
            "family": self._family(path, run),
            "verdict": verdict(run, series, config, self._studies),
            "charts": charts.of_run(series, config, axis, span),
            "events": [*events, *([{**killed, "index": len(series.events), "done": []}] if killed else [])],
            "earlier_events": len(shown) - len(events),
            "config": flatten(asdict(config)),
        }

    def _family(self, path: Path, run: View) -> View:
        """Its parent, its branches and the study that it is the target of, by their names here, if they are here."""
        folder = RunFolder(path)
        names = {RunFolder(other): name for name, other in self._found(runs=True).items()}
        parent = _parent_or_none(folder) if run.get("parent") else None
        branches = {
            name: other.path
            for other, name in names.items()
            if (other.path / LINEAGE).exists() and _parent_or_none(other) == folder
        }
        studies = self._found(runs=False)
        return {
            "parent": names.get(parent) if parent else None,
            "branches": [{"name": one["name"], "step": one.get("parent_step")} for one in self._overviews(branches)],
            "study": next((name for name, study in studies.items() if StudyFolder(study).owns(folder)), None),
        }

    def comparison(self, names: list[str], axis: charts.Axis = "step", span: charts.Span = None) -> View:
        if not 0 < len(names) <= MOST_COMPARED:
            raise UserError(f"compare 1 to {MOST_COMPARED} runs")
        found, series, configs, damaged = self._found(runs=True), {}, {}, {}
        for name in names:
            try:
                config = self._config(RunFolder(path := self._path(found, name)))
                series[name], configs[name] = self._metrics(path), flatten(asdict(config))
            except (*DAMAGE, NotFoundError) as error:
                damaged[name] = str(error)
        drawn = charts.overlaid(series, axis, span) if series else []
        runs = self._overviews({name: found[name] for name in series})
        return {"charts": drawn, "configs": configs, "damaged": damaged, "runs": runs}

    def _study_heading(self, study: StudyFolder) -> View:
        """Its state, its report or else how far it has come, and the command to type next."""
        standing = study_standing(study)
        saved = study.saved()
        nothing: View = {"table": None, "facts": {}, "answered": False}
        if standing["state"] != "finished":
            return standing | nothing | {"finding": progress_in_words(standing)}
        if not saved.get("result") or saved["kind"] not in KINDS:  # as a later release's kind is not
            return standing | nothing | {"finding": ["Finished."], "command": None}
        report = report_of(saved["kind"], saved["result"])
        return standing | {
            "finding": report.finding,
            "table": report.table,
            "facts": report.facts,
            "answered": report.answered and not report.is_bad_news,
            "command": saved["result"].get("command"),
        }

    def study(self, name: str, narrow: bool = False) -> View:
        study = StudyFolder(self._path(self._found(runs=False), name))
        runs = self._found(runs=True)
        trials = {trial: path for trial, path in runs.items() if path.parent == study.path}

        def trial_called(own_name: str) -> RunFolder:
            return RunFolder(self._path({path.name: path for path in trials.values()}, own_name))

        saved = study.saved()
        figure = None
        if has_finished(saved) and saved["kind"] in KINDS:
            figure = study_figure(saved["kind"], saved["result"], trial_called, narrow)
        studied = Path(saved.get("result", {}).get("run") or "").name
        namesakes = {run: RunFolder(path) for run, path in runs.items() if path.name == studied}
        targets = study.targets()
        return self._study_heading(study) | {
            "figure": json.loads(figure.update_layout(template=None).to_json()) if figure else None,
            "parent": next((run for run, folder in namesakes.items() if was_studied(folder, study)), None),
            "trained": [run for run, path in runs.items() if RunFolder(path) in targets],
            "runs": self._overviews(trials),
        }
