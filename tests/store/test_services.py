"""A real Dask cluster and an S3 server, both started here on 127.0.0.1."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import polars as pl
import pyarrow.fs
import pytest

import xprof_frames as xf
from tests import spaces
from tests.files.test_reading import put
from tests.store.test_store import small
from tools.synthetic_tpu import Job
from xprof_frames.core import shard

pytestmark = pytest.mark.slow


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def run(*arguments, **environment):
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)], env=os.environ | environment
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        yield run


@pytest.fixture
def dask_cluster(start, tmp_path):
    """The address of a scheduler, and its two worker processes."""
    port, local = free_port(), ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    address = f"tcp://127.0.0.1:{port}"
    start("distributed.cli.dask_scheduler", "--port", port, *local)
    wait_for(lambda: listens(port))
    workers = [
        start(
            "distributed.cli.dask_worker",
            address,
            "--nthreads",
            1,
            "--no-nanny",
            "--local-directory",
            tmp_path,
            *local,
        )
        for _ in range(2)
    ]
    return address, workers


@pytest.mark.parametrize("kills_a_worker", [False, True])
def test_dask_gives_the_local_result(kills_a_worker, dask_cluster, start, tmp_path):
    from distributed import Client

    for seed in range(24):
        put(tmp_path / f"logs/run{seed:02}/h.xplane.pb", Job(seed=seed, steps=3).profiles()[0])
    address, workers = dask_cluster
    with Client(address) as client:
        client.wait_for_workers(2, timeout=90)
        command = start(
            "xprof_frames", "convert", tmp_path / "logs", tmp_path / "store", "--scheduler", address
        )
        if kills_a_worker:
            wait_for(lambda: len(list(tmp_path.glob("store/data/*"))) >= 4)
            workers[0].kill()
            assert len(list(tmp_path.glob("store/runs/*.parquet"))) < 24
        assert command.wait(timeout=240) == 0
        mapped = xf.map_profiles(
            xf.Profile.steps, tmp_path / "logs", executor=client.get_executor(pure=False)
        )
    read = xf.read(tmp_path / "logs")
    assert mapped.frame.equals(read.steps())
    spaces.assert_same(xf.scan(tmp_path / "store"), read, ["events", "op_metrics"])


def test_answers_on_two_dask_workers_equal_the_local_ones(dask_cluster, start, tmp_path, monkeypatch):
    from distributed import Client

    store, (address, _) = tmp_path / "store", dask_cluster
    xf.convert(Job(hosts=6, chips=2, steps=4, clock_ahead={2: 10**9}).profiles(), store, as_run="job")
    local = xf.scan(store)
    monkeypatch.setattr(shard, "SHARD_SIZE", 1)  # only here: the cluster must take the shards as they come
    with Client(address) as client:
        client.wait_for_workers(2, timeout=90)
        with pytest.raises(xf.UsageError, match="get_executor"):
            xf.scan(store, executor=client)
        remote = xf.scan(store, executor=client.get_executor(pure=False))
        spaces.assert_same(remote, local, spaces.ANSWERS)
        assert remote.summary() == local.summary()
        assert remote.filter(step=2).steps().equals(local.filter(step=2).steps())
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert len(executed) == 2 and min(executed.values()) > 0
    command = start("xprof_frames", "steps", store, "--scheduler", address, "-o", tmp_path / "steps.parquet")
    assert command.wait(timeout=240) == 0
    assert pl.read_parquet(tmp_path / "steps.parquet").equals(local.steps())


def test_a_file_that_kills_its_dask_worker_fails_alone(tmp_path):
    import dask
    from distributed import Client, LocalCluster

    def time_or_death(found):
        time = found.op_metrics()["time_ps"].item()
        return os._exit(1) if time == 1 else {"time": time}

    # With no failure allowed, every task that waits on the dying worker is lost with it.
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=tmp_path,
        ) as cluster,
        Client(cluster) as client,
    ):
        executor = client.get_executor(pure=False)
        frame, failures = xf.map_profiles(time_or_death, map(small, range(1, 6)), executor=executor)
    assert frame["time"].to_list() == [2, 3, 4, 5]
    assert failures["cause"].to_list() == ["its worker process died, perhaps for lack of memory"]


@pytest.fixture
def s3(start, monkeypatch):
    """Starts a server, and gives its address and the URL options that lead to it and nowhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "EC2_METADATA_DISABLED": "true",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def serve(**environment):
        port = free_port()
        start("moto.server", "-H", "127.0.0.1", "-p", port, **environment)
        wait_for(lambda: listens(port))
        return f"127.0.0.1:{port}", f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"

    return serve


def test_read_convert_and_scan_on_s3(s3):
    import boto3

    address, options = s3()
    client = boto3.client("s3", endpoint_url=f"http://{address}", region_name="us-east-1")
    client.create_bucket(Bucket="logs")
    for number in range(1100):  # these fill the first page of the listing
        client.put_object(Bucket="logs", Key=f"all/aaa/{number}.txt", Body=b"")
    for path in spaces.SAMPLES[:3]:
        client.put_object(
            Bucket="logs", Key=f"all/{path.parent.name}/plugins/profile/{path.name}", Body=path.read_bytes()
        )
    local = xf.read(spaces.SAMPLES[:3])

    spaces.assert_same(xf.read(f"s3://logs/all{options}"), local, ["events", "op_metrics"])
    assert xf.read(f"s3://logs/all/syn*{options}").runs.height == 2
    for status in ("converted", "unchanged"):
        assert (
            xf.convert(f"s3://logs/all{options}", f"s3://logs/my store{options}")["status"].to_list()
            == [status] * 3
        )
    own = pyarrow.fs.S3FileSystem(endpoint_override=address, scheme="http", region="us-east-1")
    for stored in (xf.scan(f"s3://logs/my store{options}"), xf.scan("logs/my store", filesystem=own)):
        spaces.assert_same(stored, local, ["events", "op_metrics", "steps"])

    client.put_object(
        Bucket="logs",
        Key="all/jax_cpu/plugins/profile/host0.xplane.pb.gz",
        Body=spaces.SAMPLES[3].read_bytes(),
    )
    assert xf.convert(f"s3://logs/all{options}", f"s3://logs/my store{options}")["status"][0] == "replaced"
    stored = client.list_objects_v2(Bucket="logs", Prefix="my store/data/jax_cpu")["Contents"]
    assert len({each["Key"].split("/")[3] for each in stored} - {""}) == 1  # the replaced part is gone
    with pytest.raises(xf.FileError, match="s3://logs/nothing: no such file"):
        xf.read(f"s3://logs/nothing{options}")


def test_refused_credentials(s3):
    _, options = s3(INITIAL_NO_AUTH_ACTION_COUNT="0")
    with pytest.raises(xf.FileError, match="s3://logs/all: credentials are missing or were refused"):
        xf.read(f"s3://logs/all{options}")
