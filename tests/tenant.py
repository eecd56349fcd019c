"""A puppet that takes memory in every way there is, and runs kernels on it. Sizes are in MiB."""

import ctypes
import struct
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import puppet
from puppet import call, output

MIB = 1 << 20
# Kernels touch one word in so many, which reaches every page and costs little.
STRIDE = 64
NON_BLOCKING = 1
HEADER = ".version 7.0\n.target sm_52\n.address_size 64\n"

# `mix` finds its pointers in a structure: target[i] = 3 * target[i] + source[i] + 1.
KERNELS = f"""{HEADER}
.visible .entry mix(.param .align 8 .b8 job[24])
{{
    .reg .u32 %index, %block, %old, %other;
    .reg .u64 %offset, %target, %source;
    mov.u32 %index, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %index, %block, 256, %index;
    mul.wide.u32 %offset, %index, {4 * STRIDE};
    ld.param.u64 %target, [job+8];
    ld.param.u64 %source, [job+16];
    add.u64 %target, %target, %offset;
    add.u64 %source, %source, %offset;
    ld.global.u32 %old, [%target];
    ld.global.u32 %other, [%source];
    mad.lo.u32 %old, %old, 3, %other;
    add.u32 %old, %old, 1;
    st.global.u32 [%target], %old;
    ret;
}}
.visible .entry raise(.param .u64 flag)
{{
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
    st.volatile.global.u32 [%address], 1;
    ret;
}}
.visible .entry multiprocessors(.param .u64 answer)
{{
    .reg .u64 %address;
    .reg .u32 %id;
    ld.param.u64 %address, [answer];
    mov.u32 %id, %smid;
    mad.wide.u32 %address, %id, 1, %address;
    st.global.u8 [%address], 1;
    ret;
}}
"""


def load(text):
    return output(c_void_p, "cuModuleLoadData", text.encode())


def launch(function, blocks, threads, argument, stream=None):
    buffer = ctypes.create_string_buffer(argument)
    call(
        "cuLaunchKernel",
        function,
        blocks,
        1,
        1,
        threads,
        1,
        1,
        0,
        stream,
        (c_void_p * 1)(ctypes.addressof(buffer)),
        None,
    )


def read(address, size):
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
    return data.raw


class Tenant(puppet.Commands):
    def init(self):
        call("cuInit", 0)
        self.held = []
        return self.switch(0)

    def switch(self, device):
        self.context = output(c_void_p, "cuDevicePrimaryCtxRetain", int(device))
        call("cuCtxSetCurrent", self.context)
        self.kernels = load(KERNELS)
        return "ok"

    def befriend(self, device):
        call("cuCtxEnablePeerAccess", output(c_void_p, "cuDevicePrimaryCtxRetain", int(device)), 0)
        return "ok"

    def kernel(self, name):
        return output(c_void_p, "cuModuleGetFunction", self.kernels, name.encode())

    def mix(self, target, source, size, stream=None):
        launch(self.kernel("mix"), size // (4 * STRIDE * 256), 256, struct.pack("3Q", size, target, source), stream)

    def allocate(self, size, way="plain"):
        """Gives the address, and a function that frees it."""
        size = c_size_t(size)
        if way == "plain":
            address = output(c_uint64, "cuMemAlloc_v2", size)
        elif way == "pitched":
            address = output(
                c_uint64, "cuMemAllocPitch_v2", byref(c_size_t()), c_size_t(1000), c_size_t(size.value >> 10), 4
            )
        elif way == "managed":
            address = output(c_uint64, "cuMemAllocManaged", size, 1)
        elif way == "pool":
            address = output(c_uint64, "cuMemAllocAsync", size, None)
        else:
            handle = output(c_uint64, "cuMemCreate", size, struct.pack("4i16x", 1, 0, 1, 0), c_uint64(0))
            address = output(c_uint64, "cuMemAddressReserve", size, c_size_t(0), c_uint64(0), c_uint64(0))
            call("cuMemMap", address, size, c_size_t(0), handle, c_uint64(0))
            call("cuMemRelease", handle)
            call("cuMemSetAccess", address, size, struct.pack("3i", 1, 0, 3), c_size_t(1))
            return address.value, lambda: call("cuMemUnmap", address, size)
        return address.value, lambda: call("cuMemFree_v2", address)

    def take(self, mebibytes, way="plain"):
        """Allocate, check that it is all zero, and fill it."""
        size = int(mebibytes) * MIB
        address, free = self.allocate(size, way)
        self.held.append((address, size, free))
        was_clear = read(address, size) == bytes(size)
        call("cuMemsetD8_v2", c_uint64(address), len(self.held), c_size_t(size))
        return "ok" if was_clear else "leftovers"

    def address(self, index):
        return self.held[int(index)][0]

    def give(self):
        self.held.pop()[2]()
        return "ok"

    def check(self):
        held = enumerate(self.held, 1)
        return (
            "ok" if all(read(address, size) == bytes([mark]) * size for mark, (address, size, _) in held) else "wrong"
        )

    def free(self):
        return self.memory()["free"] / MIB

    def total(self):
        sizes = {self.memory()["total"], output(c_size_t, "cuDeviceTotalMem_v2", 0).value}
        return sizes.pop() / MIB if len(sizes) == 1 else "they differ"

    def use(self, index, times):
        """Launch kernels that name an allocation and leave it as it is."""
        address, _, _ = self.held[int(index)]
        if not hasattr(self, "scratch"):
            self.scratch = output(c_void_p, "cuMemHostAlloc", c_size_t(MIB), 0).value
        for _ in range(int(times)):
            self.mix(self.scratch, address, MIB)
        call("cuCtxSynchronize")
        return "ok"

    def race(self, first, second, times):
        """Queue kernels that name two allocations on a stream each, without waiting in between."""
        streams = [
            (self.held[int(index)], output(c_void_p, "cuStreamCreate", NON_BLOCKING)) for index in (first, second)
        ]
        for (address, size, _), stream in streams * int(times):
            self.mix(address, address, size, stream)
        call("cuCtxSynchronize")
        return "ok"

    def context_more(self):
        output(c_void_p, "cuCtxCreate_v2", 0, 0)
        call("cuCtxSetCurrent", self.context)
        return "ok"

    def limit(self, which, value):
        call("cuCtxSetLimit", int(which), c_size_t(int(value)))
        return "ok"

    def variable(self, mebibytes, kind="module"):
        text = f"{HEADER}.visible .global .b8 table[{int(mebibytes) * MIB}];"
        if kind == "module":
            module = load(text)
            self.unloading = ("cuModuleUnload", module)
        else:
            library = output(c_void_p, "cuLibraryLoadData", text.encode(), None, None, 0, None, None, 0)
            self.unloading = ("cuLibraryUnload", library)
            output(c_uint64, "cuLibraryGetGlobal", None, library, b"table")
        return "ok"

    def load_file(self, path):
        output(c_void_p, "cuModuleLoad", path.encode())
        return "ok"

    def unload(self):
        call(*self.unloading)
        return "ok"

    def local(self, kibibytes):
        """Launch a kernel whose threads each have that much local memory."""
        body = f".local .b8 own[{int(kibibytes) << 10}]; st.volatile.local.u8 [own], 1; ret;"
        module = load(f"{HEADER}.visible .entry deep(.param .u8 unused) {{ {body} }}")
        launch(output(c_void_p, "cuModuleGetFunction", module, b"deep"), 1, 1, b"")
        call("cuCtxSynchronize")
        return "ok"

    def multiprocessors(self):
        """What the attribute says, and how many a large grid runs on."""
        seen = puppet.zeros(1024).value
        launch(self.kernel("multiprocessors"), 1000, 1, struct.pack("Q", seen))
        return [output(c_int, "cuDeviceGetAttribute", 16, 0).value, sum(read(seen, 1024))]

    def fault(self):
        launch(self.kernel("raise"), 1, 1, struct.pack("Q", 8))
        call("cuCtxSynchronize")

    def rendezvous(self, index):
        """While one kernel waits for a later one, use an allocation often enough that it should move."""
        endless = output(c_void_p, "cuModuleGetFunction", load(puppet.ENDLESS.decode()), b"endless")
        waiting, working = (output(c_void_p, "cuStreamCreate", NON_BLOCKING) for _ in range(2))
        flag = output(c_void_p, "cuMemHostAlloc", c_size_t(MIB), 0).value
        ctypes.memset(flag, 0, MIB)
        address, _, _ = self.held[int(index)]
        raising = self.kernel("raise")
        launch(endless, 1, 1, struct.pack("Q", flag), waiting)
        for _ in range(8):
            self.mix(flag + MIB // 2, address, MIB // 2, working)
        launch(raising, 1, 1, struct.pack("Q", flag), working)
        call("cuCtxSynchronize")
        return "ok"


if __name__ == "__main__":
    commands = Tenant()
    puppet.obey(commands, sys.argv[1:])
    puppet.obey(commands, sys.stdin)
