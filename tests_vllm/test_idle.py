"""Servers with nothing to do leave the CPU to those that have."""

import time

import pytest

from support.processes import wait_until

SECONDS = 2


def busy_cores(server):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in server.engine_processes())

    before = used()
    time.sleep(SECONDS)
    return (used() - before) / SECONDS


def test_no_thread_of_an_idle_server_spins(servers, pytestconfig):
    """With the stock connector, each server keeps a whole core busy."""
    if pytestconfig.getoption("--attach"):
        pytest.skip("the servers are not this run's own")
    wait_until(lambda: all(busy_cores(server) < 0.25 for server in servers), "both servers to rest", 30)
