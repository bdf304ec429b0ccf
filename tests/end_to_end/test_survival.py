"""Real signals to a real two-rank job. WIDTHWISE_KILLS=30 makes the first test a soak test."""

import math
import os
import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from support import (
    CLI,
    column,
    events,
    identical,
    ranks_among,
    stored,
    tiny,
    train_here,
    trains_on,
    wait_for,
    wandb_history,
    widthwise,
)
from widthwise._src.trainer.run.folder import RunFolder

pytestmark = pytest.mark.process

KILLS = int(os.environ.get("WIDTHWISE_KILLS", 2))


@contextmanager
def running(*words, **options):
    process = psutil.Popen([*CLI, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


def is_saving(folder):
    return any(folder.path.glob("checkpoints/.*partial"))


def is_frozen(rank):
    return rank.status() == psutil.STATUS_STOPPED


def freeze_during_a_save(folder, ranks):
    """A save takes milliseconds, so the ranks are stopped first, and let go on if it had ended by then."""
    while True:
        while not is_saving(folder):
            assert all(rank.is_running() for rank in ranks), "the run ended first"
        for rank in ranks:
            rank.suspend()
        wait_for(lambda: all(map(is_frozen, ranks)))
        if is_saving(folder):
            return
        for rank in ranks:
            rank.resume()


def test_kills_a_hang_and_a_sigterm_change_no_bit(tmp_path, text):
    rng, folder, unbroken = random.Random(0), RunFolder(tmp_path / "run"), RunFolder(tmp_path / "unbroken")
    steps = 60 + 12 * KILLS
    options = (f"data.train={text}", "launch.nproc=2", f"train.steps={steps}", "checkpoint.every=2", "model.depth=1")
    widthwise("train", *tiny(*options, f"run.dir={unbroken.path}"))
    mid_save = 0
    with running("train", *tiny(*options, f"run.dir={folder.path}", "launch.timeout=8")) as job:
        for kill in range(KILLS + 1):
            trains_on(folder)
            victim = rng.choice(ranks := ranks_among(job.children(recursive=True)))
            if kill % 2:
                time.sleep(rng.random() / 20)
            else:
                freeze_during_a_save(folder, ranks)
            mid_save += kill < KILLS and all(map(is_frozen, ranks)) and is_saving(folder)
            victim.send_signal(signal.SIGKILL if kill < KILLS else signal.SIGSTOP)
            for rank in ranks:
                if rank is not victim:
                    with suppress(psutil.NoSuchProcess):
                        rank.resume()
            wait_for(lambda count=kill: len(events(folder, "restart")) > count)
        trains_on(folder)
        job.terminate()
        assert job.wait(120) == 0
    stopped = folder.summary()
    assert stopped["status"] == "stopped" and folder.checkpoint_steps()[-1] == stopped["step"]
    summary, _ = widthwise("resume", folder.path, "launch.timeout=600")
    print(f"{KILLS} kills and one hang; at least {mid_save} of the kills fell during a save")
    assert mid_save == math.ceil(KILLS / 2)
    assert summary["status"] == "finished" and identical(stored(folder), stored(unbroken))
    assert column(folder, "train/loss") == column(unbroken, "train/loss")


def test_going_back_by_hand_keeps_every_row_in_wandb(tmp_path, text):
    folder = train_here(tmp_path / "run", text, "train.steps=40", "train.stop_after=30", "checkpoint.every=10").folder
    before = column(folder, "train/loss")
    summary, _ = widthwise("resume", folder.path, "--from-step", 20, "--skip", "23:25", "wandb.mode=offline")
    assert summary["step"] == 40 and folder.checkpoint(30).with_suffix(".abandoned").is_dir()
    after = column(folder, "train/loss")
    assert after[22] == before[22] and after[23] != before[23]
    assert column(folder, "train/epoch")[23] * folder.corpus().train.sequences(32) == 26 * 8
    rows = [(row["attempt"], row["step"]) for row in wandb_history(folder, "train/loss,attempt") if "train/loss" in row]
    assert rows == [(0, step) for step in range(1, 31)] + [(1, step) for step in range(21, 41)]


def test_a_wandb_server_that_hangs_does_not_hold_up_training(tmp_path, text):
    folder = RunFolder(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as server:
        silent = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}", "WANDB_API_KEY": "0" * 40}
        options = tiny(f"data.train={text}", f"run.dir={folder.path}", "wandb.mode=auto")
        with running("train", *options, env=os.environ | silent) as job:
            assert job.wait(240) == 0
        server.settimeout(1)
        server.accept()[0].close()  # the client did try
    assert folder.summary()["status"] == "finished" and len(wandb_history(folder, "train/loss")) == 20
