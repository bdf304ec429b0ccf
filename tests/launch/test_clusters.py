"""What is decided before a job reaches a cluster: hosts, node ranks, job scripts, and jobs that are plainly wrong."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support import config_of, refusal, tiny, widthwise
from widthwise._src.launch.config.changes import overridden
from widthwise._src.launch.config.request import Request, override_values
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.runs import node_rank
from widthwise._src.trainer.errors import UserError

BIG = ("model=1b", "train.tokens=20e9", "train.batch_size=128", "data.tokenizer=bytes")
SEVEN = ("model=7b", "train.tokens=140e9", "plan.gpus=64", "plan.card=h100")


def place(config):
    return config.launch.engine, config.launch.hosts, config.launch.nodes


def script(*overrides):
    text = widthwise("train", *tiny(*overrides, "launch.dry_run=true"))[0]["script"]
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    return text


def test_hosts_mean_ssh_on_all_of_them_unless_the_nodes_are_given(tmp_path):
    def asked(*overrides):
        return place(
            requested(Request(overrides, str(tmp_path), "mine" if (tmp_path / "mine.yaml").exists() else None))
        )

    assert asked("launch.hosts=[me@10.0.0.1, 007]") == ("ssh", ("me@10.0.0.1", "007"), 2)
    assert asked("launch=cpu", "launch.hosts=[a,b]", "launch.nodes=1") == ("ssh", ("a", "b"), 1)
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nlaunch: {hosts: [a, b, c], nodes: 2}")
    assert asked() == ("ssh", ("a", "b", "c"), 2)
    assert asked("launch.hosts=[a,b,c,d]")[2] == 4 and asked("launch=local") == ("local", None, 1)


def test_a_resume_moves_a_run_between_hosts_and_engines():
    def moved(config, *overrides):
        return overridden(config, override_values(overrides), ("launch",), "on resume")

    on_two = moved(config_of(), "launch.hosts=[a,b]")
    assert place(on_two) == ("ssh", ("a", "b"), 2) == place(moved(on_two, "launch.timeout=9"))
    assert place(moved(on_two, "launch.hosts=[a,b,c]")) == ("ssh", ("a", "b", "c"), 2)
    assert place(moved(on_two, "launch=slurm")) == ("slurm", None, 1)
    assert place(moved(moved(on_two, "launch=slurm", "launch.nodes=4"), "launch.hosts=[a,b]"))[::2] == ("ssh", 2)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["launch.hosts=[-oProxyCommand=x]"], "no HOST or USER@HOST"),
        (["launch.hosts=[a:22]"], "give any port in"),
        (["launch.hosts=a,b"], "write launch.hosts=[a,b]"),
        (["launch.hosts=[a]", "launch.nodes=2"], "launch.hosts has 1"),
        (["launch.hosts=[a,b]", "launch.exclude=[b]"], "besides those in launch.exclude"),
        (["launch.hosts=[a]", "launch=slurm"], "Slurm chooses its own nodes"),
        (["launch.srun_options=--mpi=pmix"], "is for Slurm"),
        (["launch=slurm", "launch.srun_options=--ntasks=8"], "cannot hold --ntasks=8"),
        (["launch=slurm", "launch.srun_options=[--container-mounts=/a:/a,/b:/b]"], "in quotes if it has a comma"),
        (["launch=slurm", "launch.wrapper=docker run 'x"], "no closing quotation"),
    ],
)
def test_a_slip_is_named(overrides, words):
    assert words in refusal("train", *tiny(*overrides, "launch.dry_run=true"))


def test_a_containers_options_go_to_srun_and_never_to_sbatch():
    options = "launch.options=['--container-image=a b.sqsh','--qos=high','--no-container-mount-home']"
    lines = script("launch=slurm", options, "launch.srun_options=--mpi pmix", "launch.python=python3").splitlines()
    assert "#SBATCH --qos=high" in lines and not [line for line in lines if re.match("#SBATCH.*container", line)]
    steps = [line for line in lines if " srun " in line]
    assert len(steps) == 2
    assert all("'--container-image=a b.sqsh' --no-container-mount-home --mpi pmix" in step for step in steps)


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        ({}, (None, None), (0, 1)),
        ({"JOB_COMPLETION_INDEX": "3"}, (None, 4), (3, 4)),
        ({"PET_NODE_RANK": "1", "PET_NNODES": "2", "RANK": "8", "WORLD_SIZE": "16"}, (None, None), (1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "SLURM_NODEID": "0"}, (None, None), (2, 3)),
        ({"NODE_RANK": "0", "NNODES": "2"}, (1, None), (1, 2)),
        ({}, (None, 2), "which of the 2 nodes"),
        ({"JOB_COMPLETION_INDEX": "1"}, (None, None), "set launch.nodes"),
        ({"NODE_RANK": "worker-1"}, (None, 2), "whole number"),
        ({"RANK": "3", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, (None, None), "once on each node"),
    ],
)
def test_a_node_knows_its_place_from_the_usual_variables(monkeypatch, variables, given, expected):
    monkeypatch.setattr(node_rank.os, "environ", variables)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            node_rank.place_of_this_node(*given)
    else:
        assert node_rank.place_of_this_node(*given) == expected


@pytest.mark.long
def test_the_manuals_kubernetes_job_fits_the_apis_schema():
    from kubernetes_validate import ValidationError, validate

    page = (Path(__file__).parents[2] / "docs" / "reference" / "clusters.md").read_text()
    job = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    for minor in range(31, 38):
        validate(job, f"1.{minor}", strict=True)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert widthwise("node", *container["args"], "--cfg", "job")[0]["launch"]["nodes"] == job["spec"]["completions"]
    job["spec"]["completionsMode"] = job["spec"].pop("completionMode")
    with pytest.raises(ValidationError):
        validate(job, "1.31", strict=True)


@pytest.mark.parametrize("where", ["launch=slurm", "launch=local"])
def test_a_run_that_cannot_finish_on_cpus_is_refused_and_its_repeats_are_named(tmp_path, where):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "a.txt").write_text("ten bytes " * 100_000)
    found, said = widthwise("train", *BIG, "data.train=corpus/", where, "launch.nproc=1", cwd=tmp_path, expect=2)
    assert re.search(r"no GPU, and on \d+ CPU cores? this run would take over", found["error"])
    assert "repeated at least 20,000 times" in said and not (tmp_path / "runs").exists()


def test_plan_and_a_dry_run_say_the_same(tmp_path):
    (text := tmp_path / "a.txt").write_text("ten bytes " * 100_000)
    options = (*BIG, f"data.train={text}", "launch=slurm")
    warnings = " ".join(widthwise("plan", *options)[0]["warnings"])
    assert "asks Slurm for none" in warnings and "20,000 times" in warnings
    assert "asks Slurm" not in " ".join(widthwise("plan", *options, "launch.gpus=8")[0]["warnings"])
    for meant in ("launch.gpus=8", "launch.device=cpu", "launch.options=[--qos=high,--exclusive]"):
        assert "20,000 times" in widthwise("train", *options, meant, "launch.dry_run=true")[1]
    assert "64 GPUs in each node" in " ".join(widthwise("plan", *options, "launch.gpus=64")[0]["warnings"])
    endless = widthwise("train", *options, "launch.gpus=1", "train.tokens=20e12", "launch.dry_run=true")[1]
    assert "would take over 9 years" in endless
    assert "of training state" in refusal("train", "model=32b", "launch=slurm", "launch.gpus=1")


def test_the_hours_count_the_network_and_tuning_keeps_weights_off_it():
    def plan(*overrides):
        return widthwise("plan", *SEVEN, *overrides)[0]

    large, small = plan("train.batch_size=1024"), plan("train.batch_size=64")
    assert large["hours"] == pytest.approx(large["flops"] / (0.4 * 989e12 * 64) / 3600)
    assert small["sharding"] == "hybrid" and "parallel.sharding" in small["chosen"]

    full = plan("train.batch_size=64", "parallel.sharding=full")
    sending_hours = sum(full["traffic_bytes"].values()) / 25e9 * 140e9 / (64 * 4096) / 3600
    assert full["sharding"] == "full" and full["hours"] == pytest.approx(sending_hours + 0.2 * large["hours"], rel=1e-3)
    assert large["hours"] <= small["hours"] < full["hours"] / 2
    fast = plan("train.batch_size=64", "parallel.sharding=full", "plan.network_gb_per_s=300")
    assert fast["hours"] == pytest.approx(large["hours"], rel=1e-3)
    assert plan("model=32b", "train.batch_size=1024")["sharding"] == "full"  # a node cannot hold a copy
