"""What a job does with the checks' results and with its faults, and what `plan` takes from them."""

import os
import threading

import pytest

from support import events, new_run, tiny, widthwise
from widthwise._src.launch.jobs import flight_record
from widthwise._src.launch.jobs.checking import faults as of_a_job
from widthwise._src.launch.jobs.checking.bad_nodes import NodeFailed, Strikes
from widthwise._src.launch.jobs.checking.faults import Faults
from widthwise._src.launch.jobs.nodes.group import NodeGroup
from widthwise._src.launch.studies.auto import run as auto
from widthwise._src.trainer.checks.result import Result
from widthwise._src.trainer.cost import hardware, measured
from widthwise._src.trainer.run.failure import Blamed, Failure, likeliest_cause
from widthwise._src.trainer.run.recorder import Recorder

PASSED = Result("products", "passed", "right")
WRONG = Result("products", "failed", "wrong", "hardware", ["n1"])
CURED = Result("attention", "failed", "NaN. A run goes on", fallbacks=["cpu_attention"], facts={"cause": "n1: NaN"})


@pytest.fixture
def job(tmp_path, text, monkeypatch):
    """Makes a run and its `Faults`. Each short check gives the next of `answers`, and `made` counts them."""

    def make(*overrides):
        folder = new_run(tmp_path / str(len(list(tmp_path.iterdir()))), text, *overrides)
        return folder, Faults(folder, NodeGroup(folder, folder.config().launch), None, lambda: False)

    def run_checks(*_, short):
        make.made += 1
        return [make.answers.pop(0) if make.answers else PASSED], None

    make.answers, make.made = [], 0
    monkeypatch.setattr(of_a_job, "run_checks", run_checks)
    return make


def test_the_short_check_is_made_once_for_a_shape_and_again_after_a_crash(job):
    for overrides, crashes, made in (((), 0, 1), (("seed=1",), 0, 1), ((), 1, 2), (("model.width=64",), 0, 3)):
        assert job("check.enabled=true", *overrides)[1].check(crashes) is None and job.made == made
    job("check.enabled=false")[1].check(crashes=3)
    job()[1].check(crashes=0)  # on a CPU
    assert job.made == 3


def test_what_one_check_found_spares_the_next_run_both_the_check_and_the_fault(job):
    job.answers = [CURED]
    for _ in range(2):
        folder, faults = job("check.enabled=true")
        assert faults.check(0) is None and folder.config().train.avoid == ("cpu_attention",)
        assert "n1: NaN" in events(folder, "fallback")[0]["message"] and job.made == 1


@pytest.mark.parametrize(
    ("answers", "stops"),
    [
        ([Result("ecc", "warned", "errors")], False),
        ([Result("ecc", "not_checked", "broke")], False),
        ([Result("collectives", "failed", "hung")], False),
        ([WRONG, PASSED], False),
        ([WRONG, WRONG], True),
    ],
)
def test_only_a_device_that_is_wrong_twice_keeps_a_run_from_starting(job, answers, stops):
    job.answers = list(answers)
    assert isinstance(job("check.enabled=true")[1].check(0), NodeFailed) == stops and job.made == len(answers)


@pytest.mark.parametrize(
    ("faults", "host", "is_everywhere"),
    [("a b", None, None), ("a b a", "a", False), ("a b c a", "a", False), ("a b c a b", "a", True)],
)
def test_a_node_is_bad_at_its_second_fault_unless_most_nodes_fail(job, faults, host, is_everywhere):
    folder, _ = job()
    strikes = Strikes(folder, nodes=4)
    for one in faults.split():
        Recorder(folder).event("hardware_fault", 1, "wrong", host=one)
    node = strikes.bad_node()
    assert (node and node.host, node and node.is_everywhere) == (host, is_everywhere)
    Recorder(folder).event("failed", 1, "so someone has looked")
    assert strikes.bad_node() is None


def test_a_fast_path_is_given_up_at_the_second_crash_that_points_to_it(job):
    folder, faults = job()
    crash = Blamed("rank 0 on n1: no plan. More words", False, "cpu_attention", "n1")
    assert likeliest_cause([Failure("connection closed", False), crash]) is crash
    assert [faults.gave_way(crash, is_last_chance=False) for _ in range(3)] == [False, True, False]
    assert events(folder, "fallback")[0]["message"].startswith("rank 0 on n1: no plan. The run goes on without")


def test_ranks_are_asked_for_their_flight_records_and_a_dead_one_is_not_waited_for(tmp_path):
    variables = flight_record.environment(tmp_path, tmp_path)
    pipes = [f"{variables['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe" for rank in (0, 1)]
    for pipe in pipes:
        os.mkfifo(pipe)
    reader = os.open(pipes[1], os.O_RDWR)

    def as_pytorch_does():
        os.read(reader, 2)
        os.mknod(f"{variables['TORCH_FR_DUMP_TEMP_FILE']}1")

    threading.Thread(target=as_pytorch_does, daemon=True).start()
    assert not flight_record.exists(tmp_path)
    flight_record.fetch(tmp_path, tmp_path)
    assert flight_record.exists(tmp_path)


@pytest.mark.parametrize(
    ("name", "card", "has_nvlink"),
    [
        ("NVIDIA GH200 480GB", "gh200", False),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb", False),
        ("NVIDIA GB200", "gb200", True),
        ("NVIDIA H800", "h800", True),
        ("NVIDIA H20", "h20", True),
        ("NVIDIA H200", "h200", True),
        ("NVIDIA GeForce RTX 5090", "rtx5090", False),
        ("AMD Instinct MI300X", "mi300x", True),
        ("NVIDIA A100 80GB PCIe", "a100-pcie", False),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb", False),
        ("NVIDIA A100-SXM4-80GB", "a100", True),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(name, card, has_nvlink):
    found = hardware.card_named(name)
    assert (found.name, found.link > hardware.Card.link) == (card, has_nvlink)


def test_plan_and_tuning_use_what_was_measured():
    words = ("plan", "model=7b", "model.seq_len=8192", "train.batch_size=256", "plan.gpus=16", "plan.card=h100")
    assumed, _ = widthwise(*words)
    measured.store(measured.Rates("NVIDIA H100 80GB HBM3", link=1e9, network=1e9, write=4e9))
    found, _ = widthwise(*words)
    assert found["save_seconds"] == pytest.approx(assumed["save_seconds"] / 4) and found["measured"]["network"] == 1e9
    assert sum(found["traffic_bytes"].values()) < sum(assumed["traffic_bytes"].values())  # over those slow links
    assert widthwise(*words, "plan.write_gb_per_s=1")[0]["save_seconds"] == assumed["save_seconds"]


def test_an_unknown_gpu_can_be_planned_for_once_it_is_measured():
    assert "widthwise check" in widthwise("plan", "plan.card=Acme Z1", expect=2)[0]["error"]
    measured.store(measured.Rates("Acme Z1", 48.0, (9, 0), matmul_flops=200e12))
    found, _ = widthwise("plan", "model=1b")
    assert "Acme Z1" in str(found["card"]) and found["gpu_hours"] == pytest.approx(found["flops"] / 80e12 / 3600, 0.01)


def test_auto_spends_nothing_on_machines_that_fail_the_check(tmp_path, text, monkeypatch, in_process):
    row = {"name": "storage", "status": "failed", "message": "full", "fallbacks": []}
    monkeypatch.setattr(auto, "check_for", lambda *_: {"passed": False, "checks": [row], "dir": "there"})
    words = ("auto.flops=1e13", f"data.train={text}", f"run.root={tmp_path}", "check.enabled=true", "launch.nproc=1")
    found, _ = widthwise("auto", *words, "wandb.mode=disabled", expect=1)
    assert "a check failed: storage" in found["error"] and not in_process.submitted


def test_a_dry_run_prints_the_script_of_a_short_job(tmp_path, text):
    options = tiny(f"data.train={text}", "launch=slurm", "launch.time=24:00:00", "launch.exclude=[n7]")
    script = widthwise("check", *options, "launch.dry_run=true", cwd=tmp_path)[0]["script"]
    assert "--time=60" in script and "--exclude=n7" in script and not list(tmp_path.iterdir())
