"""Memory safety, other targets, refusals and the cache."""

import ctypes
import mmap
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fmdp_jax.llvm_backend import UnsupportedError, cache, native
from fmdp_jax.llvm_backend.codegen.driver import emit_driver
from tests.llvm_backend.comparison import LANE_COUNTS, trace_program
from tests.llvm_backend.test_control_flow import pick_a_costly_operand


def allocate_guarded(shape, dtype, at_end):
    """An array that touches a page on which any access faults."""
    byte_count, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner_bytes = -(-byte_count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner_bytes + 2 * page), np.uint8)
    for offset in (0, page + inner_bytes):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (inner_bytes - byte_count) * at_end
    return memory[start : start + byte_count].view(dtype).reshape(shape)


@pytest.mark.parametrize("lane_count", LANE_COUNTS)
@pytest.mark.parametrize("dtype", [np.int32, np.int8])
def test_no_index_reaches_beyond_its_own_run(lane_count, dtype):
    """Each run's table holds its own number, and only that may be read from it or stored in it."""
    unchecked = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

    def access_table(table, number, indices, floats):
        values = []
        for i in (*indices, floats[0].astype(jnp.int32), indices[0].astype(jnp.uint32)):
            values += [
                table[i],
                table.at[i].get(**unchecked),
                lax.dynamic_slice(table, (i, i), (2, 3)),
            ]
            table = table.at[i, i].set(number, **unchecked).at[i].set(number, **unchecked)
            table = lax.dynamic_update_slice(table, jnp.full((2, 2), number), (i, i))
        return table, values

    run_count, random = 11, np.random.default_rng(0)
    indices = random.choice(
        [-(2**31), -301, -300, -1, 0, 299, 300, 301, 2**29, 2**31 - 1], (run_count, 3)
    )
    numbers, floats = (
        np.arange(run_count, dtype=dtype),
        np.resize([np.nan, 1e30, -np.inf], (run_count, 1)),
    )
    arguments = numbers, np.int32(indices), np.float32(floats)
    tables = [allocate_guarded((run_count, 300, 7), dtype, at_end) for at_end in (False, True)]
    kernel = trace_program(access_table, tables[0], *arguments).compile_for_cpu(lane_count)
    for table in tables:
        table[:] = numbers[:, None, None]
        for output in kernel([table, *map(np.copy, arguments)], run_count):
            assert (numbers == output.T).all()


def test_offsets_beyond_32_bits_reach_the_right_run():
    """The array is never filled, so only the pages that are written take memory."""
    size = 2**28 + 5
    table = np.frombuffer(mmap.mmap(-1, 16 * size), np.int8).reshape(16, size)
    indices = np.int32(size - 1 - np.arange(16))
    program = trace_program(lambda x, i: x.at[i].add((size - i).astype(x.dtype)), table, indices)
    program.compile_for_cpu(16)([table, indices.copy()], 16)
    np.testing.assert_array_equal(table[:, :-17:-1], np.diag(np.arange(1, 17)))


def test_an_input_of_the_wrong_size_is_refused():
    x = np.zeros((4, 50), np.float32)
    with pytest.raises(ValueError, match=r"shape \(4, 49\)"):
        trace_program(jnp.sum, x).compile_for_cpu(4)([x[:, 1:]], 4)


@pytest.mark.parametrize(
    ("target", "machine", "register"),
    [
        (native.Target("aarch64-unknown-linux-gnu", "neoverse-n1"), 183, ".4s"),
        (native.Target("x86_64-unknown-linux-gnu", "x86-64"), 62, "%xmm"),
        (native.Target("x86_64-unknown-linux-gnu", "znver4", "+avx512f"), 62, "%zmm"),
    ],
)
def test_vector_code_is_emitted_for_other_processors(target, machine, register):
    def compute(table, n):
        return pick_a_costly_operand(table, n), jnp.exp(table / 9.0).sum(), table.reshape(-1, 5)[n]

    program = trace_program(compute, np.zeros((1, 500), np.int32), np.zeros(1, np.int32))
    assembly = program.emit_cpu_module(target.lane_count).assembly
    for text in (assembly, emit_driver(target.architecture)):
        code = native.compile_object(text, target)
        assert code[:4] == b"\x7fELF" and int.from_bytes(code[18:20], "little") == machine
    assert register in native.create_target_machine(target).emit_assembly(
        native.llvm.parse_assembly(assembly)
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.fft.fft, "complex64"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16"),
        (lax.lgamma, "primitive lgamma"),
        (lambda x: lax.cond(x[0] > 0, lax.digamma, abs, x), "primitive digamma"),
        (lambda x: jax.debug.print("{}", x), "side effects"),
        (lambda x: jnp.sort(jnp.tile(x, 999)), "sort is not supported over 2,997"),
        (lambda x: jax.random.uniform(jax.random.key(0, impl="rbg")), "key<rbg>"),
        (lambda x: lax.bitcast_convert_type(x, jnp.int8), "different widths"),
    ],
)
def test_an_unsupported_program_is_refused_before_lowering(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        trace_program(function, np.zeros((1, 3), np.float32))


CACHE_SCRIPT = """
import sys, numpy as np, jax.numpy as jnp
from fmdp_jax.llvm_backend import native
from tests.llvm_backend.comparison import run_on_llvm
compilations, compile_object = [], native.compile_object
native.compile_object = lambda *arguments: compilations.append(1) or compile_object(*arguments)
table = np.arange(999.0) * int(sys.argv[1])
(values,) = run_on_llvm(lambda index: jnp.asarray(table)[index], np.int32([500]))
print(*values, len(compilations))
"""


def test_a_later_process_reuses_a_kernel_with_its_own_constants(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    outputs = [
        subprocess.check_output([sys.executable, "-c", CACHE_SCRIPT, x], text=True) for x in "23"
    ]
    assert outputs == ["1000.0 2\n", "1500.0 0\n"]


def test_the_cache_survives_damage_and_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 300)
    assert cache.read_or_create("a", lambda: b"first") == b"first"
    assert cache.read_or_create("a", lambda: b"second") == b"first"
    (tmp_path / "a.kernel").write_bytes((tmp_path / "a.kernel").read_bytes()[:-1])
    assert cache.read_or_create("a", lambda: b"third") == b"third"
    for key in "bcde":
        cache.read_or_create(key, lambda: bytes(100))
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(cache, "get_cache_directory", lambda: next(tmp_path.iterdir()) / "kernels")
    assert cache.read_or_create("a", lambda: b"unwritable") == b"unwritable"
