"""The scripts in launch/ and docker/, and what real launchers do to a run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from llm.config.load import to_yaml
from llm.train.loop import train
from llm.train.records import read_lines
from llm.train.signals import Signals
from tests.support import (
    CPU,
    ROOT,
    assert_same_curve,
    checksums,
    curve,
    events,
    on_ranks,
    run_llm,
    saved_steps,
    wait_for,
)
from tests.test_ranks import train_on

ENV = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
ENV["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{ENV['PATH']}"
COMMON = {"data.seq_len": 36, "model.num_experts": 4, "train.batch_size": 8, "train.steps": 6}


@pytest.fixture
def config(run, tmp_path):
    """A config file, whose curve in one process is in `alone`."""
    train(run(COMMON | {"out": str(tmp_path / "alone")}), CPU)
    (tmp_path / "run.yaml").write_text(to_yaml(run(COMMON)))
    return tmp_path / "run.yaml"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(command, log, **env):
    with log.open("w") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file, env=ENV | env)
    try:
        yield process
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else ():
            member.kill()


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable, as command prefixes. Each has an address and a name of its own."""
    names = [f"llm{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        steps = [f"netns add {names[1]}", "link add wire netns {} type veth peer name wire netns {}".format(*names)]
        for number, name in enumerate(names, 1):
            steps += [f"-n {name} {step}" for step in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up")]
            steps += [f"-n {name} link set lo up"]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        rename = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"
        yield [
            ["ip", "netns", "exec", name, "unshare", "--uts", sys.executable, "-c", rename, f"10.77.0.{number}"]
            for number, name in enumerate(names, 1)
        ]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@contextmanager
def two_nodes(hosts, config, *overrides, ranks=1):
    script = [ROOT / "launch/nodes.sh", 2, "10.77.0.1:29400", config, *overrides]
    env = {"RANKS": str(ranks), "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        logs = [config.with_name(f"node{number}.log") for number in (0, 1)]
        yield (
            [stack.enter_context(started(host + script, log, **env)) for host, log in zip(hosts, logs, strict=True)],
            logs,
        )


@pytest.mark.parametrize("layout", [["parallel.replicate=2", "parallel.expert=2"], ["parallel.engine=zero3"]])
def test_two_nodes_train_like_one_process(hosts, config, layout):
    with two_nodes(hosts, config, *layout, ranks=2) as (nodes, logs):
        assert [node.wait(200) for node in nodes] == [0, 0], [log.read_text() for log in logs]
    assert sorted(log.read_text().count("Saved") for log in logs) == [0, 1]
    assert_same_curve(config.with_name("run"), config.with_name("alone"))


@pytest.mark.parametrize(("how", "engine"), [(signal.SIGKILL, "zero2"), (signal.SIGSTOP, "fsdp")])
def test_when_a_rank_dies_or_hangs_the_others_end_with_an_error(hosts, config, how, engine):
    overrides = ["train.steps=1e6", "parallel.timeout_minutes=0.15", f"parallel.engine={engine}"]
    with two_nodes(hosts, config, *overrides) as (nodes, logs):
        wait_for(lambda: any("step 1 " in log.read_text() for log in logs))
        nodes[1].children()[0].send_signal(how)
        began = time.monotonic()
        assert nodes[0].wait(60) != 0 and time.monotonic() - began < 30
    assert "lost contact with another rank" in logs[0].read_text()


@pytest.mark.parametrize(("script", "engine"), [("torchrun.sh", "zero1"), ("accelerate.sh", "fsdp")])
def test_the_launchers_of_one_node(config, script, engine):
    command, log = [ROOT / "launch" / script, config, f"parallel.engine={engine}", "--json"], config.with_name("log")
    with started(command, log, RANKS="2", PORT=str(free_port())) as process:
        assert process.wait(200) == 0, log.read_text()
    assert_same_curve(config.with_name("run"), config.with_name("alone"))
    report = json.loads(run_llm("inspect", config.with_name("run"), "--json").stdout)
    assert (report["engine"], report["mesh"]["shard"]) == (engine, 2)
    assert report["params_per_rank"] == pytest.approx(report["total_params"] / 2, rel=0.01)


def test_check_counts_the_ranks():
    assert json.loads(run_llm("check", "--json", ranks=2).stdout)["ranks"] == 2


@pytest.mark.parametrize(("linter", "pattern"), [("shellcheck", "*/*.sh"), ("hadolint", "docker/*.Dockerfile")])
def test_the_scripts_and_images_pass_their_linters(linter, pattern):
    done = subprocess.run([linter, *ROOT.glob(pattern)], capture_output=True, text=True, env=ENV)
    assert done.returncode == 0, done.stdout + done.stderr


def steps_done(run):
    return len(list(read_lines(run / "metrics.jsonl")))


LONG = ["train.steps=1e6", "eval.every=1e6", "checkpoint.every=1e6"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_ends_one_process(config, number):
    run, log = config.with_name("run"), config.with_name("log")
    with started([sys.executable, "-m", "llm", "train", config, *LONG], log) as process:
        wait_for(lambda: steps_done(run) > 2)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert saved_steps(run) == [steps_done(run)] and "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("target", "number", "more"),
    [
        ("worker", signal.SIGTERM, ["parallel.engine=zero2"]),
        ("launcher", signal.SIGUSR1, ["eval.every=1", "eval.tokens=1e6", "train.micro_batch_size=1"]),
        ("launcher", signal.SIGKILL, []),
    ],
)
def test_a_signal_makes_all_ranks_save_the_same_step(config, target, number, more):
    run, log = config.with_name("run"), config.with_name("log")
    with started(["nohup", ROOT / "launch/torchrun.sh", config, *LONG, *more], log, RANKS="2") as launcher:
        wait_for(lambda: steps_done(run) > 0)
        launcher.send_signal(signal.SIGHUP)  # a closed terminal, which must change nothing
        before = steps_done(run)
        wait_for(lambda: steps_done(run) > before)
        workers = launcher.children()
        (launcher if target == "launcher" else workers[-1]).send_signal(number)
        launcher.wait(60)
        wait_for(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))
    assert saved_steps(run)[-1] == steps_done(run) == events(run, "stop")[0].step
    assert run_llm("inspect", run, "--verify").returncode == 0


def test_a_launcher_that_died_during_the_start_up_is_noticed(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert Signals().number == 0
    monkeypatch.setattr(os, "getppid", lambda: -1)
    assert Signals().number == signal.SIGTERM


SIGNALLED = "trap 'kill -KILL $!; echo \"$LAST_WORDS\" >&2; exit 1' USR2; sleep 60 & echo $$ >pid; wait"
RUNNING, SAVED = "JobState=RUNNING PreemptTime=None", "Saved run/checkpoints/step-000009"


@pytest.mark.parametrize(
    ("srun", "state", "last_words", "status", "calls"),
    [
        ("exit 0", RUNNING, "", 0, []),
        ("exit 3", RUNNING, "", 3, []),
        ("exit 1", "JobState=RUNNING PreemptTime=2027-01-01T00:00:00", "", 0, ["requeue 7_2"]),
        (SIGNALLED, RUNNING, SAVED, 0, ["--signal USR1 7_2", "requeue 7_2"]),
        (SIGNALLED, RUNNING, "", 2, ["--signal USR1 7_2"]),
        (SIGNALLED, "JobState=COMPLETING PreemptTime=None", SAVED, 1, ["--signal USR1 7_2"]),
    ],
    ids=["finished", "failed", "preempted", "out of time", "no progress", "cancelled while saving"],
)
def test_when_a_slurm_job_requeues_itself(tmp_path, monkeypatch, srun, state, last_words, status, calls):
    """Slurm needs daemons, so its commands have stand-ins here. The job is the task whose id is also its array's."""
    monkeypatch.chdir(tmp_path)
    scontrol = f'if [ "$1" = show ]; then echo {state}; else echo "$@" >>calls; fi'
    for name, body in {"srun": srun, "scontrol": scontrol, "scancel": 'echo "$@" >>calls; kill -USR2 $(<pid)'}.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    Path("calls").touch()
    env = {f"SLURM_{key}": "7" for key in ("JOB_ID", "ARRAY_JOB_ID", "JOB_NUM_NODES")} | {"SLURM_ARRAY_TASK_ID": "2"}
    env |= {"PATH": f"{tmp_path}{os.pathsep}{ENV['PATH']}", "LAST_WORDS": last_words}
    with started([ROOT / "launch/slurm.sh", "run.yaml"], tmp_path / "log", **env) as job:
        if srun == SIGNALLED:
            wait_for(lambda: Path("pid").exists() and Path("pid").read_text())
            job.send_signal(signal.SIGUSR1)
        assert job.wait(30) == status
    assert Path("calls").read_text().splitlines() == calls and last_words in Path("log").read_text()


def test_torchrun_restarts_a_run_whose_worker_was_killed(run, tmp_path):
    changes = COMMON | {"train.steps": 40, "checkpoint.every": 3, "model.num_layers": 2}
    on_ranks(2, train_on, run(changes | {"out": str(tmp_path / "straight")}))
    (config := tmp_path / "run.yaml").write_text(to_yaml(run(changes)))
    with started([ROOT / "launch/torchrun.sh", config], tmp_path / "log", RANKS="2", RESTARTS="2") as launcher:
        for step, rank in ((8, -1), (20, 0)):
            wait_for(lambda step=step: steps_done(tmp_path / "run") > step or launcher.poll() is not None)
            launcher.children()[rank].kill()
        assert launcher.wait(100) == 0, (tmp_path / "log").read_text()
    assert curve(tmp_path / "run") == curve(tmp_path / "straight")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "straight")


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its torchrun always waits 30 seconds")
def test_a_save_may_take_longer_than_torchruns_own_patience(config):
    run, log = config.with_name("run"), config.with_name("log")
    config.with_name("sitecustomize.py").write_text(
        "import os, time\n"
        "rename = os.rename\n"
        "os.rename = lambda old, new, **more: (time.sleep(40 * ('step-' in str(new))), rename(old, new, **more))\n"
    )
    command = [ROOT / "launch/torchrun.sh", config, *LONG]
    with started(command, log, RANKS="2", PYTHONPATH=f"{ROOT}{os.pathsep}{config.parent}") as launcher:
        wait_for(lambda: steps_done(run) > 1)
        launcher.terminate()
        launcher.wait(100)
    assert saved_steps(run) == [steps_done(run)]
