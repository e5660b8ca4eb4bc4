"""Sends a program's custom calls to a driver of tests/native, under a sanitizer or an emulator.

A number is 8 bytes, and a string is its length and its bytes. A request is the target, the choices,
the attributes in order of name, the operands' and the results' types, and the operands' contents.
The reply is an error, or an empty string and the results' contents. An empty target is the end.
"""

import contextlib
import shlex
import socket
import struct
import subprocess
import tempfile
import threading
from unittest import mock

import jax
import numpy as np
from harness import Backend

_SECONDS_TO_START = 60
# XLA's numbers for them.
_TYPES = {
    **{"bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint32": 8},
    **{"float16": 10, "float32": 11, "float64": 12, "bfloat16": 16},
    **{"float8_e5m2": 19, "float8_e4m3fn": 20},
}


def _encode(item):
    """A list is its length and its items. A tuple is its items alone."""
    if isinstance(item, str | bytes):
        data = item.encode() if isinstance(item, str) else item
        return _encode(len(data)) + data
    if isinstance(item, list | tuple):
        return _encode(len(item)) * isinstance(item, list) + b"".join(map(_encode, item))
    return struct.pack("<q", item)


def _attribute(name, value):
    if isinstance(value, str):
        return name, 0, value
    return name, _TYPES[np.asarray(value).dtype.name], np.asarray(value).tobytes()


def _type_of(array):
    return _TYPES[array.dtype.name], array.size * array.dtype.itemsize, [*array.shape]


class _Process:
    def __init__(self, command):
        self._command, self._log = command, tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            server.bind(path := f"{folder}/socket")
            server.listen()
            server.settimeout(_SECONDS_TO_START)
            arguments = [*shlex.split(command), path]
            self._process = subprocess.Popen(arguments, stdout=self._log, stderr=self._log)
            with server.accept()[0] as connection:
                self._stream = connection.makefile("rwb")

    def send(self, request):
        self._stream.write(request)
        self._stream.flush()

    def _receive(self):
        (size,) = struct.unpack("<q", self._stream.read(8))
        return self._stream.read(size)

    def reply(self, results):
        """An error, or else that many results' contents."""
        if error := self._receive():
            return f"{error.decode()}, from `{self._command}`", []
        return "", [self._receive() for _ in range(results)]

    def close(self):
        with contextlib.suppress(BrokenPipeError), self._stream:  # The log says why it ended.
            self.send(_encode(""))
        with self._log:
            status = self._process.wait()
            self._log.seek(0)
            log = self._log.read(20000).decode(errors="replace")
            assert status == 0, f"{self._command}\n{log}"


class Driver:
    """Stands in for a back end's library. Every command gets every call.

    A tool that finds a fault must exit with an error.
    """

    def __init__(self, commands):
        self._processes = [*map(_Process, commands)]
        self._lock, self._calls, self._choices = threading.Lock(), 0, {}

    def calls(self):
        return self._calls

    def override(self, **choices):
        self._choices = choices

    def close(self):
        with contextlib.ExitStack() as stack:
            for process in self._processes:
                stack.callback(process.close)

    def call(self, target, operands, results, attributes):
        request = (
            target,
            [*self._choices.items()],
            [_attribute(*pair) for pair in sorted(attributes.items())],
            [*map(_type_of, operands)],
            [*map(_type_of, results)],
            *(array.tobytes() for array in operands),
        )
        with self._lock:
            for process in self._processes:
                process.send(_encode(request))
            replies = [process.reply(len(results) - 1) for process in self._processes]
            if errors := [error for error, _ in replies if error]:
                raise ValueError(f"jaxnorm: {target} of {operands[0].shape}: {'; '.join(errors)}")
            self._calls += 1
        _, contents = replies[0]  # A sanitizer may change the occupancy, and so a sum's order.
        pairs = zip(contents, results[:-1], strict=True)
        return [np.frombuffer(data, r.dtype).reshape(r.shape) for data, r in pairs]

    def ffi_call(self, target, results, **_):
        # As bytes: a callback's thread lacks the caller's `enable_x64`.
        def as_bytes(array):
            return (
                array if array.dtype.itemsize == 1 else jax.lax.bitcast_convert_type(array, "uint8")
            )

        def call(*operands, **attributes):
            types = [(array.shape, array.dtype) for array in operands]

            def send(*arrays):
                pairs = zip(arrays, types, strict=True)
                given = [
                    np.frombuffer(np.asarray(a).tobytes(), t).reshape(s) for a, (s, t) in pairs
                ]
                return [
                    r.ravel().view("uint8") for r in self.call(target, given, results, attributes)
                ]

            flat = [jax.ShapeDtypeStruct((_type_of(r)[1],), "uint8") for r in results[:-1]]
            replies = jax.pure_callback(send, flat, *map(as_bytes, operands))
            pairs = zip(replies, results[:-1], strict=True)
            return [*(reply.view(r.dtype).reshape(r.shape) for reply, r in pairs), None]

        return call


@contextlib.contextmanager
def driven(commands, name):
    """A back end whose kernels are those of a driver."""
    driver = Driver(commands)
    try:
        with mock.patch.object(jax.ffi, "ffi_call", driver.ffi_call):
            yield Backend(name, jax.devices("cpu")[0], driver)
    finally:
        driver.close()
