"""The number of cores follows the CPU quota of the process's control groups."""

import pytest

import anabranch as ab
from anabranch.engine.threads import cores
from anabranch.engine.threads.blas import budget
from tests.engine.threads.test_parallel import blas_threads
from tests.rigs import TIMEOUT

GROUPS, MOUNTS, ROOT = "/proc/self/cgroup", "/proc/self/mountinfo", "/sys/fs/cgroup"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


def version_2(quota):
    return {GROUPS: "0::/\n", f"{ROOT}/cpu.max": f"{quota} 100000\n"}


HOSTS = {
    "no control groups": ({}, 64),
    "no quota": (version_2("max"), 64),
    "whole cores": (version_2(200000), 2),
    "a fraction more": (version_2(250000), 3),
    "a fraction of one": (version_2(10000), 1),
    "more than there are": (version_2(10**8), 64),
    "nonsense": ({GROUPS: "0::/\nwhat\n", f"{ROOT}/cpu.max": "1 0 x"}, 64),
    "the least of nested groups": (
        {
            GROUPS: "0::/pods/a:b/app\n",
            f"{ROOT}/pods/cpu.max": "800000 100000",
            f"{ROOT}/pods/a:b/cpu.max": "150000 50000",
            f"{ROOT}/pods/a:b/app/cpu.max": "max 100000",
            f"{ROOT}/pods/other/cpu.max": "100000 100000",
        },
        3,
    ),
    "version 1 without a quota": ({GROUPS: "1:cpu:/\n"} | version_1(f"{ROOT}/cpu", -1), 64),
    "version 1 beside version 2": (
        {GROUPS: "3:cpuset:/x\n2:cpu,cpuacct:/docker/id\n0::/\n"}
        | version_1(f"{ROOT}/cpu,cpuacct", 400000),
        4,
    ),
    "a group below the one that is mounted": (
        {
            GROUPS: "2:cpu,cpuacct:/docker/id/app\n",
            MOUNTS: "37 36 0:33 /docker/id /groups rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n",
        }
        | version_1("/groups/app", 500000),
        5,
    ),
}


@pytest.fixture
def host(monkeypatch):
    """The files of a machine with 64 cores."""
    files = {}
    monkeypatch.setattr(cores, "_read", lambda path: files.get(str(path), ""))
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield files
    monkeypatch.undo()
    budget.rescan()


@pytest.mark.parametrize(("files", "expected"), HOSTS.values(), ids=HOSTS)
def test_the_default_number_of_workers_follows_the_cpu_quota(host, files, expected):
    host.update(files)
    with ab.Engine() as engine:
        assert engine.threads == expected


def test_blas_keeps_to_the_quota_even_for_one_worker(host):
    host.update(version_2(100000))
    before = blas_threads()
    with ab.Engine(threads=8) as engine:
        assert engine.submit(blas_threads).result(TIMEOUT) == {1}
    assert blas_threads() == before
