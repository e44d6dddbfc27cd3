"""How kernels are matched, and how they are called."""

import ctypes
import threading

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    NativeCall,
    OpInfo,
    OpPackage,
    Resource,
    RuntimeHandle,
    Signature,
    Status,
    Storage,
    Tensor,
)
from tests.support.models import ModelBuilder
from tests.support.plugins import (
    BYTES,
    CROUTON,
    FLAT,
    SHAPE,
    assert_gives,
    chain,
    compiled,
    invert,
    inverter,
    launches,
    values,
)

X = values()


def with_kernels(*kernels, **options):
    return compiled(OpInfo("Op", kernels), **options)


def filling(value, signature=FLAT, **details):
    return Kernel(
        lambda h, outputs, i: outputs[0].write(value), [signature], [signature], **details
    )


def test_the_first_match_runs_whatever_it_costs():
    context = with_kernels(
        filling(1, FLAT._replace(element_type=ElementType.FLOAT16)),
        filling(2, predicate=lambda op, inputs: inputs[0].shape != SHAPE),
        filling(3, cost=lambda handle, inputs: 1e9),
        filling(4, cost=lambda handle, inputs: 1),
    )
    assert [launch.kernel for launch in launches(context)] == ["<lambda>#3"]
    assert_gives(context, [X], np.full_like(X, 3))


def test_each_candidate_says_why_it_failed():
    kernels = [
        filling(0, FLAT._replace(element_type=ElementType.QINT16), name="wide"),
        Kernel(invert, [FLAT, FLAT], [FLAT], name="binary"),
        filling(0, FLAT._replace(layout=Layout.SINGULAR), name="scalar"),
        filling(
            0, FLAT._replace(mem_placement=MemLoc.DDR_ONLY), resources=Resource.HMX, name="far"
        ),
        filling(0, predicate=lambda op, inputs: False, name="picky"),
    ]
    with pytest.raises(qc.NoKernelError) as caught:
        with_kernels(*kernels)
    assert str(caught.value) == (
        "node 0: no kernel of acme::Op matches (wide: input 0 is QUINT8, not QINT16; "
        "binary: it takes 2 inputs, not 1; "
        "scalar: input 0 has the shape (1, 9, 10, 33), which SINGULAR cannot hold; "
        "far: input 0 is DDR_ONLY, which on HMX only a flat constant can be; "
        "picky: its predicate refuses)"
    )


def test_blocks_of_any_layout_need_rank_4():
    with pytest.raises(qc.NoKernelError, match="has rank 5, and blocks need 4"):
        with_kernels(filling(0, Signature(storage=Storage.INDIRECT)), model=chain(shape=(2,) * 5))


def test_a_predicate_reads_constants_but_no_other_data():
    def predicate(op, inputs):
        with pytest.raises(qc.PackageError, match="no data yet"):
            inputs[0].read()
        return inputs[1].parameter == (7,)

    kernel = Kernel(invert, [FLAT, Signature()], [FLAT], predicate=predicate)
    assert_gives(compiled(OpInfo("Op", [kernel], parameters=lambda node: [7])), [X], ~X)


def test_variable_inputs_and_outputs_take_the_last_signature():
    def rotate(handle, outputs, inputs):
        layouts = [tensor.layout for tensor in (*inputs, *outputs)]
        assert layouts == [Layout.FLAT_4, *[Layout.CROUTON_8] * 5]
        for output, source in zip(outputs, [*inputs[1:], inputs[0]], strict=True):
            output.write(source.read())

    m = ModelBuilder()
    inputs = [m.input(SHAPE, "uint8", **BYTES) for _ in range(3)]
    model = m.build(m.custom("Op", inputs, [m.tensor(SHAPE, "uint8", **BYTES) for _ in inputs]))
    kernel = Kernel(rotate, [FLAT, CROUTON], [CROUTON], variable_inputs=True, variable_outputs=True)
    a, b, c = (values(seed=seed) for seed in range(3))
    assert_gives(with_kernels(kernel, model=model), [a, b, c], b, c, a)


@pytest.mark.parametrize("may_share", [False, True])
def test_only_a_source_destructive_kernel_shares_its_input(may_share):
    shared = []

    def function(handle, outputs, inputs):
        shared.append(np.shares_memory(outputs[0].raw_data, inputs[0].raw_data))
        invert(handle, outputs, inputs)

    kernel = Kernel(function, [FLAT], [FLAT], source_destructive=may_share)
    assert_gives(with_kernels(kernel, model=chain("Op", "Op", "Op")), [X], ~X)
    assert any(shared) == may_share


def test_an_input_that_is_still_needed_is_not_overwritten():
    m = ModelBuilder()
    x, y, z = m.input(SHAPE, "uint8", **BYTES), *(m.tensor(SHAPE, "uint8", **BYTES) for _ in "yz")
    model = m.build([m.custom("Op", [x], y), m.custom("Op", [x], z)])
    kernel = Kernel(invert, [FLAT], [FLAT], source_destructive=True)
    assert_gives(with_kernels(kernel, model=model), [X], ~X, ~X)


def test_precomputation_fills_its_zeroed_bytes_once():
    places = []

    def precompute(handle, outputs, inputs):
        assert handle.precomputed_data.tolist() == [0, 0] and not handle.srm_context
        handle.precomputed_data[0] = inputs[1].parameter[0]
        places.append(outputs[0])
        return Status.SUCCESS

    kernel = Kernel(
        None,
        [FLAT, Signature()],
        [FLAT],
        precompute=precompute,
        precomputed_data_size=2,
        function_with_precomputed_data=lambda handle, data: places[0].write(data[0]),
    )
    context = compiled(OpInfo("Op", [kernel], parameters=lambda node: [5]))
    assert_gives(context, [X], np.full_like(X, 5))
    assert len(places) == 1


def test_precomputation_may_return_a_native_call():
    @ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_uint32] * 2)
    def fill(arguments, part, parts):
        start, stop = (arguments[1] * at // parts for at in (part, part + 1))
        ctypes.memset(arguments[0] + start, 9, stop - start)
        return 0

    def bind(handle, outputs, inputs):
        arguments = np.array([outputs[0].address, outputs[0].nbytes], np.int64).tobytes()
        return NativeCall(ctypes.cast(fill, ctypes.c_void_p).value, arguments)

    context = with_kernels(Kernel(None, [FLAT], [FLAT], precompute=bind))
    assert_gives(context, [X], np.full_like(X, 9))


@pytest.mark.parametrize("run", [{"threads": 1}, {"threads": 2}, {"threads": 1, "checked": True}])
def test_slices_with_a_sync_block_run_together(run):
    barrier = threading.Barrier(3, timeout=30)

    def function(handle, outputs, inputs):
        flags = handle.sync_block
        assert flags.tolist() == [0] * 5 and handle.num_slices == 3
        barrier.wait()
        flags[handle.slice_number] = handle.slice_number + 1
        barrier.wait()
        rows = handle.share(SHAPE[1])
        outputs[0].raw_data[:, rows.start : rows.stop] = flags.sum()

    kernel = Kernel(function, [FLAT], [FLAT], Resource.HVX, multithreaded=True, sync_block_size=5)
    context = with_kernels(kernel, hvx_threads=3)
    for _ in range(2):
        np.testing.assert_array_equal(context.run([X], **run)[0], np.full_like(X, 6))


@pytest.mark.parametrize(
    ("resources", "multithreaded", "threads"),
    [
        (Resource.MAIN, False, [0]),
        (Resource.HVX, False, [Resource.HVX]),
        (Resource.HVX, True, [Resource.HVX] * 2),
        (Resource.HMX, False, [Resource.HMX]),
    ],
)
def test_resources(resources, multithreaded, threads):
    calls = []

    def function(handle, outputs, inputs):
        assert isinstance(handle, RuntimeHandle) and isinstance(inputs[0], Tensor)
        assert handle.srm_context and handle.sync_block is None
        calls.append((handle.slice_number, handle.num_slices, handle.thread_resources))

    kernel = Kernel(function, [FLAT], [FLAT], resources, multithreaded=multithreaded)
    with_kernels(kernel, hvx_threads=2).run([X])
    assert calls == [(at, len(threads), kind) for at, kind in enumerate(threads)]


def test_one_function_on_two_resources_is_two_kernels():
    def function(handle, outputs, inputs):
        outputs[0].write(handle.thread_resources)

    on_hmx = Kernel(function, [FLAT], [FLAT], Resource.HMX, predicate=lambda op, inputs: False)
    context = with_kernels(on_hmx, Kernel(function, [FLAT], [FLAT], Resource.HVX))
    assert_gives(context, [X], np.full_like(X, Resource.HVX))


@pytest.mark.parametrize(
    ("status", "text"),
    [(Status.UNSUPPORTED, r"1 \(UNSUPPORTED\)"), (Status.REGISTRATION_ERROR, "4"), (77, "77")],
)
def test_a_status_that_is_not_zero_is_an_error(status, text):
    with pytest.raises(qc.ExecutionError, match=f"acme::Op.*node 0.* returned the status {text}"):
        with_kernels(Kernel(lambda *_: status, [FLAT], [FLAT])).run([X])


def test_a_failed_precomputation_is_an_error():
    kernel = Kernel(invert, [FLAT], [FLAT], precompute=lambda *_: Status.ERROR_FATAL)
    with pytest.raises(qc.PackageError, match=r"precompute failed: .*ERROR_FATAL"):
        with_kernels(kernel).run([X])


def test_a_cost_is_shared_among_the_slices_and_must_not_be_negative():
    def cycles(work):
        details = {"resources": Resource.HVX, "multithreaded": True, "cost": lambda h, i: work}
        return launches(with_kernels(filling(0, **details), hvx_threads=4))[0].cycles

    assert cycles(9000) - cycles(1000) == pytest.approx(2000)
    with pytest.raises(qc.PackageError, match="op Op, cost, for node 0: the cost is -1"):
        cycles(-1)


@pytest.mark.parametrize("layout", [Layout.FLAT_4, Layout.CROUTON_8])
def test_operands_lie_where_their_signatures_say(layout):
    def placed(name, source, result):
        def function(handle, outputs, inputs):
            assert [t.placement for t in (*inputs, *outputs)] == [source, source, result]
            outputs[0].write(inputs[0].read() + inputs[1].read())

        source_at, result_at = (Signature(layout=layout, mem_placement=m) for m in (source, result))
        kernel = Kernel(function, [source_at, source_at], [result_at])
        return OpInfo(name, [kernel], parameters=lambda node: [X])

    memories = (MemLoc.DDR_ONLY, MemLoc.TCM_ONLY)
    infos = [placed(f"{a.name}{b.name}", a, b) for a in memories for b in memories]
    names = [infos[at].name for at in (0, 0, 1, 0, 3, 2, 3, 1, 2, 0)]
    assert_gives(compiled(*infos, model=chain(*names)), [X], X * np.uint8(11))


def test_ddr_or_tcm_leaves_what_is_large_in_ddr():
    def where(**options):
        anywhere = FLAT._replace(mem_placement=MemLoc.DDR_OR_TCM)
        kernel = Kernel(lambda h, o, i: o[0].write(i[0].placement), [anywhere], [anywhere])
        return (
            with_kernels(kernel, model=chain(shape=shape), **options).run([values(shape)])[0].max()
        )

    shape = (1, 64, 64, 32)
    assert (where(), where(vtcm_mb=0.25)) == (MemLoc.TCM_ONLY, MemLoc.DDR_ONLY)


def test_two_compiles_hold_different_packages_of_one_name():
    first, second = OpPackage("acme", [inverter()]), OpPackage("acme", [OpInfo("Op", [filling(4)])])
    contexts = [
        qc.compile(chain(), runtime="qnn", op_packages=[package]) for package in (first, second)
    ]
    assert_gives(contexts[0], [X], ~X)
    assert_gives(contexts[1], [X], np.full_like(X, 4))
    with pytest.raises(qc.UnsupportedError, match="must be claimed by an op package"):
        qc.compile(chain(), runtime="qnn", strict=True)
