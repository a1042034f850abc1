"""The parent that stands between a container and its role."""

import signal
import subprocess
import sys

import pytest

START = "import os, sys, time\nfrom tercet.startup import continue_in_child\ncontinue_in_child()\n"


@pytest.mark.parametrize(
    ("role", "code"), [("pass", 0), ("sys.exit(4)", 4), ("os.kill(os.getpid(), 9)", 137)]
)
def test_it_exits_as_the_role_does(role, code):
    assert subprocess.run([sys.executable, "-c", START + role]).returncode == code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_role_that_has_no_handler_yet_is_stopped(number):
    role = START + "print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", role], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.send_signal(number)
        assert parent.wait() == 128 + number
