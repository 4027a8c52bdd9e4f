"""The few calls of NVIDIA's driver and of NCCL that the runtime makes, as cuda.h and nccl.h declare them."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

NCCL_IN_PROGRESS = 7
NCCL_BYTE = 0
OLDEST_NCCL = 21400
"""The first whose calls can return at once, so that a dead peer blocks nobody."""
_NOT_READY = 600
_STREAM_NON_BLOCKING = 1


class CudaError(Exception):
    """The message is a clause."""


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    """The start of `ncclConfig_t`. NCCL reads only `size` bytes, and has defaults for the rest."""

    _pack_, _layout_ = 4, "ms"
    _fields_ = [("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)]

    @classmethod
    def non_blocking(cls) -> "Config":
        return cls(ctypes.sizeof(cls), 0xCAFEBEEF, OLDEST_NCCL, 0)


_NCCL_CALLS: dict[str, list[Any]] = {
    "ncclGetVersion": [POINTER(c_int)],
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclCommInitRankConfig": [POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)],
    "ncclCommGetAsyncError": [c_void_p, POINTER(c_int)],
    "ncclCommAbort": [c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}
_DRIVER_CALLS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamQuery": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
}


class Cuda:
    """On this process's first card, in the context that the frameworks use too. Raises CudaError."""

    def __init__(self, nccl_library: str, driver_library: str = "libcuda.so.1") -> None:
        self._nccl, self._driver = _load(nccl_library, _NCCL_CALLS), _load(driver_library, _DRIVER_CALLS)
        self._nccl.ncclGetErrorString.restype = c_char_p
        version, device, self._context, self.stream = c_int(), c_int(), c_void_p(), c_void_p()
        self.nccl("GetVersion", version)
        if version.value < OLDEST_NCCL:
            raise CudaError(f"{nccl_library} is older than NCCL 2.14")
        self.nccl_version = version.value
        self.driver("Init", 0)
        self.driver("DeviceGet", device, 0)
        self.driver("DevicePrimaryCtxRetain", self._context, device)
        self.use_on_this_thread()
        self.driver("StreamCreate", self.stream, _STREAM_NON_BLOCKING)

    def use_on_this_thread(self) -> None:
        self.driver("CtxSetCurrent", self._context)

    def driver(self, call: str, *arguments: Any) -> bool:
        """False if the answer is "not yet"."""
        if (code := getattr(self._driver, f"cu{call}")(*arguments)) not in (0, _NOT_READY):
            raise CudaError(f"the driver's cu{call} failed with error {code}")
        return not code

    def nccl(self, call: str, *arguments: Any) -> None:
        self._require_success(getattr(self._nccl, f"nccl{call}")(*arguments), f"nccl{call}")

    def is_settled(self, communicator: c_void_p) -> bool:
        """Whether NCCL has carried out the last call, or has put it on the stream."""
        self.nccl("CommGetAsyncError", communicator, state := c_int())
        self._require_success(state.value, "NCCL")
        return state.value != NCCL_IN_PROGRESS

    def _require_success(self, code: int, what: str) -> None:
        if code not in (0, NCCL_IN_PROGRESS):
            raise CudaError(f"{what} failed: {self._nccl.ncclGetErrorString(code).decode(errors='replace')}")


def _load(library: str, calls: dict[str, list[Any]]) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library)
        for name, argument_types in calls.items():
            getattr(loaded, name).argtypes = argument_types
    except (OSError, AttributeError) as error:
        raise CudaError(str(error)) from None
    return loaded


class Memory(NamedTuple):
    address: int
    size_bytes: int


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p), ("device", c_int * 2), ("ndim", c_int), ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16), ("shape", POINTER(ctypes.c_int64)),
        ("strides", c_void_p), ("byte_offset", c_uint64),
    ]  # fmt: skip


_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def memory_of(capsule: Any) -> Memory:
    """Of a flat array's DLPack capsule, which must stay alive while the memory is used."""
    tensor = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
    return Memory((tensor.data or 0) + tensor.byte_offset, tensor.shape[0] * tensor.bits // 8)
