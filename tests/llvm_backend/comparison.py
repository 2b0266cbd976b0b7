"""Runs a function of one run on the LLVM back end, and compares it with `jit` of `vmap`."""

import jax
import numpy as np

from fmdp_jax.llvm_backend import Program

LANE_COUNTS = (1, 4, 8, 16)


def trace_program(function, *arguments, shared=(), donate=True):
    """Arguments have a leading axis of runs, unless their position is in `shared`."""
    is_batched = [position not in shared for position in range(len(arguments))]
    types = [
        jax.ShapeDtypeStruct(x.shape[batched:], x.dtype)
        for x, batched in zip(arguments, is_batched, strict=True)
    ]
    is_donated = [batched and donate for batched in is_batched]
    return Program(jax.jit(function).trace(*types), is_batched, is_donated)


def run_on_llvm(function, *arguments, shared=(), lane_counts=(8,), donate=True):
    """The flat outputs, which must be identical at every lane count, and on a GPU under --gpu."""
    program = trace_program(function, *arguments, shared=shared, donate=donate)
    run_count = len(next(x for n, x in enumerate(arguments) if n not in shared))
    outputs = []
    for lane_count in lane_counts:
        copies = [np.array(x) for x in arguments]
        outputs.append(program.compile_for_cpu(lane_count)(copies, run_count))
        for position, (copy, argument) in enumerate(zip(copies, arguments, strict=True)):
            if position in shared or not donate:
                np.testing.assert_array_equal(copy, argument)
        for actual, first in zip(outputs[-1], outputs[0], strict=True):
            assert_identical(actual, first)
    if jax.default_backend() == "gpu":
        for actual, first in zip(
            run_on_gpu(program, arguments, run_count), outputs[0], strict=True
        ):
            assert_identical(actual, first)
    return outputs[0]


def run_on_gpu(program, arguments, run_count):
    kernel = program.gpu_kernel
    return jax.device_get(jax.jit(lambda x: kernel(x, run_count))([*arguments, *kernel.constants]))


def run_on_xla(function, *arguments, shared=()):
    axes = [None if position in shared else 0 for position in range(len(arguments))]
    with jax.default_device(jax.devices("cpu")[0]):
        # The reference runs once, so optimising it would only take time.
        options = {"xla_backend_optimization_level": 0}
        outputs = jax.jit(jax.vmap(function, axes), compiler_options=options)(*arguments)
    return jax.device_get(jax.tree.leaves(outputs))


def assert_identical(actual, expected):
    """Zeros must have the same sign. Any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        is_zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


def assert_matches_xla(function, *arguments, rtol=None, atol=0, shared=(), **options):
    """Exactly, unless `rtol` is given."""
    outputs = run_on_llvm(function, *arguments, shared=shared, **options)
    for actual, expected in zip(
        outputs, run_on_xla(function, *arguments, shared=shared), strict=True
    ):
        if expected.dtype.kind == "f":
            # XLA's remainder comes from the C library, which does not flush a subnormal result.
            actual, expected = (
                np.where(abs(x) < 2.0**-126, np.copysign(0, x), x) for x in (actual, expected)
            )
        if rtol is None or expected.dtype.kind != "f":
            assert_identical(actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)
