"""The job of `widthwise check`. It starts as a run's job does, and then makes all checks instead of training."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from ...trainer import files
from ...trainer.checks.result import Result
from ...trainer.checks.table import checks_for
from ...trainer.config import Config
from ...trainer.cost import hardware, measured
from ...trainer.run.folder import RunFolder
from ..terminal.output import printable, say
from .checking.findings import Findings
from .checking.launching import run_checks
from .supervisor import Job

FILE = "check.json"  # marks the folder as a check's; it has `grace` and, at the end, `checks`
VERSION = 1


def job_for(folder: RunFolder) -> type[Job]:
    return CheckJob if (folder.path / FILE).exists() else Job


class CheckJob(Job):
    def run(self) -> dict[str, Any]:
        folder = self.folder
        self._begin()
        asked = files.read_json(folder.path / FILE, VERSION)
        try:
            with ExitStack() as held:
                self._take_gpus(held)
                results = self._results(asked["grace"])
            files.write_json(folder.path / FILE, VERSION, asked | {"checks": list(map(asdict, results))})
            folder.update_summary(status="finished")
        finally:
            self._nodes.dismiss("")
            shutil.rmtree(folder.checkpoint(0).parent, ignore_errors=True)
        return folder.summary()

    def _results(self, grace: float | None) -> list[Result]:
        config, corpus = self.config, self.folder.corpus()
        obstacle = self._gather_nodes()
        if obstacle or self._stopping():
            rest = [
                Result(check.name, "not_checked", "the ranks did not start") for check in checks_for(config, corpus)
            ]
            return [Result("launch", "failed", obstacle.message if obstacle else "it was stopped"), *rest]

        results, cause = run_checks(self.folder, self._nodes, self._gpus, self._stopping, False, grace, _say_status)
        if cause:
            name = "completion" if self._stopping() else "launch"  # a stop is no fault of the machines
            return [Result(name, "failed", f"the checks ended early, since {cause}"), *results]
        Findings(config, corpus).note(results, self._nodes.place(self._gpus), full=True)
        with suppress(OSError):  # the answer matters more than keeping it
            measured.store(_rates_in(results, config))
        launch = config.launch
        started = f"{launch.ranks} x {launch.device} started, on {', '.join(dict.fromkeys(self._nodes.hosts))}"
        return [Result("launch", "passed", started), *results]


def _say_status(result: Result) -> None:
    say(printable(f"{result.name}: {result.status.replace('_', ' ')}"))


def _rates_in(results: list[Result], config: Config) -> measured.Rates:
    """The rates that `plan` and tuning will use. A slow link is as real as a fast one, but a wrong result has none."""
    facts: dict[str, Any] = {}
    for result in results:
        if result.status in ("passed", "warned") or result.fallbacks:
            facts |= result.facts
    if config.launch.device != "cuda":
        return measured.Rates("cpu", write=facts.get("write"))

    card = hardware.installed_card()
    peak_flops = card.tflops * 1e12 or facts.get("matmul_flops")
    mfu = {}
    if peak_flops and "flops_without_padding" in facts:
        mfu[measured.step_key(config)] = facts["flops_without_padding"] / peak_flops
    rates: dict[str, Any] = {key: facts.get(key) for key in ("matmul_flops", "link", "network", "write")}
    return measured.Rates(card.name, card.memory_gib, card.capability, mfu=mfu, **rates)
