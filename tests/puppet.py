"""A CUDA program that a test steers: it reads a command from each line of stdin and answers with a line of JSON.

A command that fails answers with CUDA's error code. Commands given as arguments run first.
"""

import ctypes
import json
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

ENDLESS = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry endless(.param .u64 flag)
{
    .reg .u64 %address;
    .reg .u32 %value;
    .reg .pred %clear;
    ld.param.u64 %address, [flag];
again:
    ld.volatile.global.u32 %value, [%address];
    setp.eq.u32 %clear, %value, 0;
    @%clear bra again;
    ret;
}
"""


class CudaError(Exception):
    pass


def call(name, *arguments):
    code = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if code:
        raise CudaError(code)


def output(kind, name, *arguments):
    value = kind()
    call(name, byref(value), *arguments)
    return value


def zeros(size):
    pointer = output(c_uint64, "cuMemAlloc_v2", c_size_t(size))
    call("cuMemsetD8_v2", pointer, 0, c_size_t(size))
    return pointer


class Commands:
    def pid(self):
        return os.getpid()

    def init(self):
        call("cuInit", 0)
        call("cuCtxSetCurrent", output(c_void_p, "cuDevicePrimaryCtxRetain", 0))
        self.word = zeros(4)
        return self.work()

    def uuids(self):
        call("cuInit", 0)
        count = output(c_int, "cuDeviceGetCount").value
        return [bytes(output(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", device)).hex() for device in range(count)]

    def name(self):
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), 0)
        return name.value.decode()

    def memory(self):
        free, total = c_size_t(), c_size_t()
        call("cuMemGetInfo_v2", byref(free), byref(total))
        return {"free": free.value, "total": total.value}

    def work(self):
        """Make a trip to the device and back."""
        call("cuMemsetD32_v2", self.word, 42, c_size_t(1))
        return "ok" if output(c_int, "cuMemcpyDtoH_v2", self.word, c_size_t(4)).value == 42 else "wrong"

    def hold(self, mebibytes):
        """Take and touch that much device memory, and as much pinned memory."""
        size = int(mebibytes) << 20
        zeros(size)
        ctypes.memset(output(c_void_p, "cuMemHostAlloc", c_size_t(size), 0), 1, size)
        return self.work()

    def reserve(self):
        """Allocate all that is said to be free, and say how much that was."""
        free = self.memory()["free"]
        output(c_uint64, "cuMemAlloc_v2", c_size_t(free))
        return free

    def stream(self, direction, copies):
        """Copy 32 MiB up or down, many times over, so that data is always in flight."""
        size = c_size_t(32 << 20)
        device, host = zeros(size.value), ctypes.create_string_buffer(size.value)
        for copy in range(int(copies)):
            if direction == "up":
                call("cuMemcpyHtoD_v2", device, host, size)
            else:
                call("cuMemcpyDtoH_v2", host, device, size)
            if copy == 0:
                print(json.dumps("streaming"), flush=True)
        return self.work()

    def load(self, path):
        output(c_void_p, "cuModuleLoad", os.fsencode(path))
        return "ok"

    def spin(self):
        """Launch a kernel that never ends, and wait for it."""
        module = output(c_void_p, "cuModuleLoadData", ENDLESS)
        function = output(c_void_p, "cuModuleGetFunction", module, b"endless")
        flag = zeros(4)
        call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, (c_void_p * 1)(ctypes.addressof(flag)), None)
        print(json.dumps("spinning"), flush=True)
        call("cuCtxSynchronize")
        return "ended"


def obey(commands, lines):
    for line in lines:
        name, *arguments = line.split()
        try:
            answer = getattr(commands, name)(*arguments)
        except CudaError as error:
            answer = error.args[0]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    commands = Commands()
    obey(commands, sys.argv[1:])
    obey(commands, sys.stdin)
