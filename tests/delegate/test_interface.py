"""The Java interface, the external library and the plugin."""

import gc
import json
import logging
import re
import subprocess
import sys
import tracemalloc
import weakref
from enum import IntEnum

import numpy as np
import pytest
from ai_edge_litert.interpreter import load_delegate

import qcompiler as qc
from qcompiler import delegate as qnn
from qcompiler.delegate import Capability, OpPackageInfo, Options, QnnDelegate
from qcompiler.litert import bridge
from qcompiler.qhpi import Kernel, OpInfo, OpPackage
from tests.support.delegate import delegated_nodes, htp, interpreter_with, invoke
from tests.support.mixed import QUANTIZED, sandwich
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.plugins import FLAT, chain, inverter, values
from tests.support.shared import ROOT, SHARED, needs_shared

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"


def run(model, delegate, inputs=None):
    return invoke(interpreter_with(model, delegate), inputs or random_inputs(model))


@needs_shared
def test_every_enum_of_the_specification():
    text = (SHARED / "spec" / "qnn-delegate-java.md").read_text()
    sections = text.split("- enum class ")[1:]
    assert len(sections) == 16
    for section in sections:
        kind = getattr(qnn, section.split()[0])
        members = re.findall(r"enumerator (\w+) = (\d+)", section)
        assert [(member.name, str(member.value)) for member in kind] == members


def test_the_defaults_that_are_not_zero():
    options = Options()
    values = {name: getattr(options, name) for name in Options.__slots__}
    assert {name: value for name, value in values.items() if value} == {
        "graph_priority": 2,
        "gpu_precision": 2,
        "htp_precision": 1,
        "htp_use_conv_hmx": 1,
    }
    options.set_htp_options(2, 0, 1, 2)
    options.set_dsp_options(4, 2)
    options.set_gpu_options(3)
    options.backend_type = "htp"
    kept = QnnDelegate(options).options
    assert isinstance(kept.htp_performance_mode, IntEnum)
    assert (kept.htp_performance_mode, kept.htp_precision, kept.htp_pd_session) == (2, 0, 1)
    assert (kept.htp_optimization_strategy, kept.dsp_pd_session, kept.gpu_precision) == (2, 2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend_type": 0}, "backend_type is undefined"),
        ({"backend_type": "dsp", "target": "sm8650"}, "has no dsp backend"),
        ({"htp_precision": 2}, r"htp_precision is 2: choose from 0 \(quantized\), 1 \(fp16\)"),
        ({"htp_precision": qnn.GpuPrecision.GPU_PRECISION_FP32}, "htp_precision is <GpuP"),
        ({"htp_pd_session": "adaptive"}, "htp_pd_session is 'adaptive'"),
        ({"htp_vtcm_size": -1}, "htp_vtcm_size is -1"),
        ({"htp_device_id": 0.5}, "htp_device_id is 0.5: give a whole number"),
        ({"skip_ops": [5000]}, "give builtin operator codes"),
        ({"skip_node_ids": 3}, "skip_node_ids is 3: give a list"),
        ({"skel_library_dir": 3}, "skel_library_dir is 3: give a string"),
        ({"op_package_options": ["a.py"]}, "give a list of OpPackageInfo"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qc.OptionError, match=message):
        htp(**options)


def test_capabilities_follow_the_target():
    def capabilities(target):
        return [c.value for c in Capability if QnnDelegate.check_capability(c, target)]

    assert capabilities(None) == [0, 1, 2, 3]
    assert (capabilities("qcs6490"), capabilities("sm8250")) == ([0, 2], [2, 3])
    assert QnnDelegate.get_version() == [1, 0, 0]


def test_a_closed_delegate_refuses_to_run():
    with htp() as delegate:
        interpreter = interpreter_with(sandwich(), delegate)
        invoke(interpreter, random_inputs(sandwich()))
        assert delegate.is_available() and delegate.get_native_handle()
    assert not delegate.is_available() and not delegate.get_native_handle()
    delegate.close()
    with pytest.raises(RuntimeError, match="the delegate is closed"):
        interpreter.invoke()
    with pytest.raises(RuntimeError, match="the delegate is closed"):
        interpreter_with(sandwich(), delegate)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (
            {"htp_vtcm_size": 0.0625, "htp_num_hvx_threads": 1},
            {"vtcm_mb": 0.0625, "hvx_threads": 1},
        ),
        ({"htp_vtcm_size": 99, "htp_num_hvx_threads": 99}, {}),
        ({"htp_use_conv_hmx": 0}, {"short_conv_hmx": False}),
        ({"htp_optimization_strategy": 1}, {"optimization": "prepare"}),
        ({"htp_optimization_strategy": 2}, {"optimization": "o3"}),
        ({"htp_performance_mode": 5}, {"performance_mode": "low_power_saver"}),
        ({"backend_type": "dsp", "htp_vtcm_size": 0.01}, {"target": "sm8250"}),
    ],
)
def test_options_reach_the_compiler(options, keywords):
    delegate = htp(**options)
    np.testing.assert_equal(
        run(EXAMPLE, delegate), reference_outputs(EXAMPLE, random_inputs(EXAMPLE))
    )
    usual = {"precision": "quantized", "performance_mode": "default", "runtime": "qnn-delegate"}
    context = qc.compile(EXAMPLE.read_bytes(), **usual | keywords)
    assert delegate.summary == context.summary
    assert delegate._manifest.options == context.manifest.options


@pytest.mark.parametrize(("number", "precision"), [*enumerate(["fp32", "fp32", "fp16", "hybrid"])])
def test_gpu_precisions(number, precision):
    m = ModelBuilder()
    weights = m.constant(np.random.default_rng(0).normal(size=(8, 600)).astype(np.float32))
    model = m.build(m.op("FULLY_CONNECTED", [m.input((1, 600)), weights], m.tensor()))
    outputs = run(model, delegate := htp(backend_type="gpu", gpu_precision=number))
    context = qc.compile(model, backend="gpu", precision=precision)
    assert (delegate.summary.backend, delegated_nodes(delegate)) == ("gpu", [[0]])
    np.testing.assert_equal(outputs, context.run(random_inputs(model)))


def test_fold_relu_warns_where_it_changes_results():
    m = ModelBuilder()
    weights = m.constant(np.full((1, 1, 1, 1), -1, np.int8), scale=1.0)
    operands = [m.input((1, 1, 1, 1), **QUANTIZED), weights, m.constant([0], scale=0.1)]
    model = m.build(
        m.op("CONV_2D", operands, m.tensor(None, **QUANTIZED), fused_activation_function="RELU")
    )
    inputs = [np.full((1, 1, 1, 1), 5, np.int8)]
    assert run(model, htp(), inputs)[0].item() == 0
    with pytest.warns(UserWarning, match="node 0 may give other results: fold relu"):
        assert run(model, htp(htp_use_fold_relu=1), inputs)[0].item() == -5


def test_each_delegate_has_its_own_log_level(caplog):
    def messages(level):
        caplog.clear()
        run(sandwich(), htp(log_level=level, htp_vtcm_size=99))
        return [record.levelno for record in caplog.records]

    assert (messages(0), messages(2)) == ([], [logging.WARNING])
    assert set(messages(5)) == {logging.WARNING, logging.INFO, logging.DEBUG}
    assert (
        "TfLiteQnnDelegate delegate: 4 nodes delegated out of 5 nodes with 2 partitions."
        in caplog.messages
    )
    assert "node 2 (ATAN2) stays on the CPU" in caplog.text


def test_an_ops_map_names_the_custom_op():
    package = OpPackage("acme", [inverter("Invert")])
    infos = [
        OpPackageInfo("acme", package, "Provider", t, {"Not": "Invert"}) for t in ("CPU", "HTP")
    ]
    np.testing.assert_equal(
        run(chain("Not"), htp(op_package_options=infos), [values()]), [~values()]
    )
    for info, message in [
        (
            OpPackageInfo("acme", package, ops_map={"Not": "Flip"}),
            "but the package has acme::Invert",
        ),
        (OpPackageInfo("other", package), "no op package named 'other', only acme"),
        (OpPackageInfo("acme", "libAcme.so"), "a Hexagon library does not run here"),
    ]:
        with pytest.raises(qc.PackageError, match=message):
            htp(op_package_options=[info])


@pytest.mark.parametrize("failing", ["kernel", "early_rewrite"])
def test_an_exception_in_a_package_is_an_error_and_no_fallback(failing, caplog):
    def fail(*_):
        raise ArithmeticError("out of luck")

    op = (
        OpInfo("Op", [Kernel(fail, [FLAT], [FLAT])])
        if failing == "kernel"
        else inverter(early_rewrite=fail)
    )
    delegate = htp(op_package_options=[OpPackageInfo("", OpPackage("acme", [op]))], log_level=1)
    with pytest.raises(RuntimeError, match="out of luck"):
        run(chain(), delegate)
    assert "out of luck" in caplog.text
    assert qnn.QnnDelegatePlugin.get_delegate_errno(delegate) == 1


def test_the_external_library():
    keys = {"backend_type": "htp", "htp_precision": 0, "htp_pd_session": "signed", "profiling": 1}
    loaded = load_delegate(qnn.library_path(), keys | {"skip_node_ids": "3, 4"})
    delegate = qnn.loaded_delegate(loaded)
    np.testing.assert_equal(
        run(sandwich(), loaded), reference_outputs(sandwich(), random_inputs(sandwich()))
    )
    assert delegated_nodes(delegate) == [[0, 1]]
    assert delegate.get_profiling_result()
    del loaded
    gc.collect()
    assert not delegate.is_available()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "backend_type is undefined"),
        ({"backend_type": "npu"}, "backend_type is 'npu': choose from"),
        ({"backend_type": "htp", "speed": "9"}, "there is no option 'speed'"),
    ],
)
def test_the_external_library_reports_bad_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        load_delegate(qnn.library_path(), keys)


def test_the_library_imports_qcompiler_itself_and_may_last_until_the_exit():
    script = (
        "import sys; from ai_edge_litert.interpreter import *;"
        "d = load_delegate(sys.argv[1], {'backend_type': 'htp', 'log_level': 3});"
        "i = Interpreter(sys.argv[2], experimental_delegates=[d]); i.allocate_tensors(); i.invoke()"
    )
    command = [sys.executable, "-P", "-c", script, qnn.library_path(), EXAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "10 nodes delegated out of 10 nodes" in done.stderr
    assert "Exception" not in done.stderr


SETTINGS = {
    "delegate": "NONE",
    "max_delegated_partitions": 1,
    "compilationCachingSettings": {"modelToken": "007", "cacheDir": None},
    "stable_delegate_loader_settings": {"delegate_path": "libQnnTFLiteDelegate.so"},
    "qnn_settings": {
        "htp_precision": "HTP_PRECISION_QUANTIZED",
        "skip_node_ids": [0],
        "strict": False,
    },
}


def test_the_plugin_is_found_by_its_entry_point():
    plugin = qnn.get_delegate_plugin_api()(b"\xef\xbb\xbf" + json.dumps(SETTINGS).encode())
    assert (plugin.options.model_token, plugin.options.htp_precision) == ("007", 0)
    run(sandwich(), delegate := plugin.create())
    assert (delegated_nodes(delegate), plugin.get_delegate_errno(delegate)) == ([[3, 4]], 0)
    plugin.destroy(delegate)
    assert not delegate.is_available()
    assert qnn.parse_settings("\ufeff{}") == qnn.options_default()
    with pytest.raises(qc.OptionError, match="no delegate plugin 'armnn'"):
        qnn.get_delegate_plugin_api("armnn")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{", "not JSON"),
        ("[]", "the settings must be a JSON object, not list"),
        ('{"backend_type": "gpu"}', "has no field 'backend_type': options go in qnn_settings"),
        ('{"qnn_settings": {"log_level": 9}}', "log_level is 9"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(qc.OptionError, match=message):
        qnn.parse_settings(settings)


def test_another_delegate_may_call_the_prepare_step():
    class Outer(bridge.Delegate):
        def choose_nodes(self, graph):
            assert qnn.do_prepare(graph.address, inner) == 0
            return []

        def create_kernel(self, graph, params):
            raise AssertionError("no node was chosen")

    inner = qnn.create_delegate()
    run(sandwich(), Outer("outer"))
    assert delegated_nodes(inner) == [[0, 1], [3, 4]]


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.full)])
def test_delegates_leak_nothing(count):
    model, inputs = sandwich(), random_inputs(sandwich())

    def cycle():
        with htp(profiling=2) as delegate:
            run(model, delegate, inputs)
        return weakref.ref(delegate)

    def traced():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    cycle()
    tracemalloc.start()
    try:
        cycle()
        before, references = traced(), [cycle() for _ in range(count)]
        assert traced() - before < 30_000 + 1_000 * count
    finally:
        tracemalloc.stop()
    assert not any(reference() for reference in references)
