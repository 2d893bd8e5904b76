"""The emulator's library, and the structures of executor/program.h and driver/state.h."""

import ctypes
import functools
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int32,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum

from tests.emulator.environment import DRIVER

SPECIAL_REGISTERS = (
    "%tid.x",
    "%laneid",
    "%ntid.x",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
)
SPACE_SHIFT = 56


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2
    LOCAL = 3
    PARAMETER = 4


class Control(IntEnum):
    NEXT = 0
    BRANCH = 1
    EXIT = 2
    BARRIER = 3


class Instruction(Structure):
    _fields_ = (
        ("operation", c_void_p),
        ("operands", c_void_p),
        ("outputs", c_uint16),
        ("inputs", c_uint16),
        ("guard", c_int32),
        ("target", c_uint32),
        ("control", c_uint8),
        ("negates_guard", c_bool),
        ("needs_all_lanes", c_bool),
        ("only_moves", c_bool),
        ("space", c_uint8),
        ("element_bytes", c_uint8),
        ("is_signed", c_bool),
        ("is_volatile", c_bool),
        ("has_wide_outputs", c_bool),
        ("transposes", c_bool),
    )


class Launch(Structure):
    _fields_ = (
        ("instructions", POINTER(Instruction)),
        ("initial_values", POINTER(c_uint32)),
        ("parameters", c_char_p),
        ("slots", c_uint32),
        ("parameter_bytes", c_uint32),
        ("shared_bytes", c_uint32),
        ("local_bytes", c_uint32),
        ("grid", c_uint32 * 3),
        ("threads", c_uint32),
        ("runs_backwards", c_bool),
        ("reached", POINTER(c_bool)),
    )


class Outcome(Structure):
    _fields_ = (
        ("fault", c_char_p),
        ("instruction", c_int32),
        ("earlier_instruction", c_int32),
        ("block", c_uint32),
        ("thread", c_uint32),
        ("warp_instructions", c_uint64),
    )


class Function(Structure):
    _fields_ = (("name", c_char_p), ("ptx", c_char_p), ("device", c_int), ("dynamic_shared_limit", c_int))


class Shape(Structure):
    _fields_ = (("grid", c_uint32 * 3), ("threads", c_uint32), ("shared_bytes", c_uint32))


class Callbacks(Structure):
    _fields_ = (
        ("launch", CFUNCTYPE(c_bool, c_void_p, POINTER(c_void_p), POINTER(Shape), c_void_p)),
        ("record_copy", CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint64, c_void_p)),
        ("record_fill", CFUNCTYPE(c_bool, c_void_p, c_int, c_uint64, c_void_p)),
        ("begin_capture", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("end_capture", CFUNCTYPE(c_bool)),
        ("replay", CFUNCTYPE(c_bool, c_void_p)),
    )


library = ctypes.CDLL(str(DRIVER))
library.emulator_find_operation.restype = c_void_p
library.emulator_is_allocated.argtypes = (c_uint64,)
library.emulator_is_allocated.restype = c_bool


@functools.cache
def find_operation(name: str) -> int | None:
    return library.emulator_find_operation(name.encode())


def run(launch: Launch) -> Outcome:
    outcome = Outcome()
    library.emulator_run(ctypes.byref(launch), ctypes.byref(outcome))
    return outcome


def copy_to_card(data: bytes) -> int:
    address = c_void_p()
    library.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(len(data)))
    ctypes.memmove(address, data, len(data))
    return address.value
