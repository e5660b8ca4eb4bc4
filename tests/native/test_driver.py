"""The sanitizers' harness must report a fault, whichever tool finds it."""

import shlex
import sys

import jax
import numpy as np
import pytest
from driver import Driver
from harness import each

# Sends a reply unasked, reads until the other side closes, and exits with a status.
_STAND_IN = """
import socket, struct, sys
error, status, path = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(path)
    for text in [error.encode()] if error else [b"", b"\\7"]:
        connection.sendall(struct.pack("<q", len(text)) + text)
    connection.shutdown(socket.SHUT_WR)
    while connection.recv(4096):
        pass
print("the tool's report")
sys.exit(int(status))
"""


def stand_in(error="", status=0):
    return shlex.join([sys.executable, "-c", _STAND_IN, error, str(status)])


def call(driver):
    byte = jax.ShapeDtypeStruct((1,), "uint8")
    return driver.call("target", [np.zeros(1, "uint8")], [byte, byte], {})


@each("failing", [0, 1])
def test_an_error_from_any_command_fails_the_call(failing):
    driver = Driver([stand_in("launch failure" * (index == failing)) for index in range(2)])
    with pytest.raises(ValueError, match=r"target of \(1,\): launch failure"):
        call(driver)
    driver.close()


def test_a_tools_exit_status_fails_the_test_with_its_report():
    driver = Driver([stand_in(), stand_in(status=1)])
    assert call(driver) == [7]
    with pytest.raises(AssertionError, match="the tool's report\n"):
        driver.close()
