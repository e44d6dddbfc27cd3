import numpy as np
import pytest
from msgspec.structs import replace

from qcompiler.errors import OptionError
from qcompiler.qhpi import Machine
from qcompiler.targets import list_targets, load_target
from qcompiler.targets.catalog import for_backend
from qcompiler.targets.ranges import figure_ranges
from qcompiler.targets.writer import target_text

SM8650 = load_target("sm8650")
MB = 1 << 20


def test_the_built_in_targets():
    targets = list_targets()
    features = {
        t.name: (t.backend, t.machine.tcm_bytes / MB, *t.machine[1:5])
        for t in targets
        if not t.lender
    }
    assert features == {
        "qcs6490": ("htp", 2, 2, True, False, False),
        "sa8295p": ("htp", 8, 4, True, True, False),
        "sm8250": ("dsp", 0.25, 4, False, False, False),
        "sm8450": ("htp", 8, 4, True, True, False),
        "sm8550": ("htp", 8, 4, True, True, True),
        "sm8650": ("htp", 8, 4, True, True, True),
        "sm8750": ("htp", 8, 6, True, True, True),
        "sm8850": ("htp", 8, 8, True, True, True),
        "gpu": ("gpu", 0, 1, False, True, False),
    }
    for target in targets:
        assert tuple(target.grades) == Machine._fields
        assert target.configure() == target.machine
        for name in (target.name, target.title, *target.aliases, target.path):
            assert load_target(name) == target


@pytest.mark.parametrize(
    ("name", "chip", "architecture", "vtcm_mb", "has_fp16", "lender"),
    [
        ("8+ Gen 1", "sm8475", "v69", 8, True, "sm8450"),
        ("8s Gen 3", "sm8635", "v73", 4, False, "sm8550"),
        ("X Elite", "sc8380xp", "v73", 8, True, "sm8550"),
        ("888", "sm8350", "v68", 4, True, "sa8295p"),
        ("778G", "sm7325", "v68", 2, False, "qcs6490"),
    ],
)
def test_a_chip_without_measurements_borrows(name, chip, architecture, vtcm_mb, has_fp16, lender):
    target = load_target(name)
    assert (target.name, target.architecture, target.lender) == (chip, architecture, lender)
    assert (target.machine.tcm_bytes, target.machine.has_fp16) == (vtcm_mb * MB, has_fp16)
    assert target.machine.ddr_bytes == load_target(lender).machine.ddr_bytes
    assert (target.grades["ddr_bytes"], target.error) == ("borrowed", None)


def test_every_figure_of_every_hexagon_is_inside_its_range():
    for target in (target for target in list_targets() if target.backend != "gpu"):
        ranges, machine = figure_ranges(target), target.machine
        assert ranges.keys() == set(Machine._fields[Machine._fields.index("clock_ghz") :])
        for name, (low, high, _, source) in ranges.items():
            is_absent = name.startswith("hmx") and not getattr(machine, name)
            assert source and (is_absent or low <= getattr(machine, name) <= high), (
                target.name,
                name,
            )


def test_every_target_prints_as_a_file_that_stands_alone(tmp_path):
    for target in list_targets():
        (path := tmp_path / "copy.toml").write_text(target_text(target))
        assert replace(load_target(path), path=target.path, lender=target.lender) == target


@pytest.mark.parametrize(
    "name", ["SM8650", " sm-8650 ", "8 Gen 3", "8gen3", "Qualcomm® Snapdragon_8_gen_3"]
)
def test_common_names(name):
    assert load_target(name) is SM8650


@pytest.mark.parametrize("name", ["sm9999", "", "8++ Gen 1", "Snapdragon", "x" * 5000])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(OptionError, match=r"no target is called.*sm8650 \(Snapdragon 8 Gen 3\)"):
        load_target(name)


def test_a_target_is_a_name_or_a_path():
    with pytest.raises(OptionError, match="give a name or the path"):
        load_target(8650)


def test_tcm_is_whole_pages(caplog):
    machine = SM8650.configure(vtcm_mb=np.float32(0.3), hvx_threads=np.int64(2))
    assert machine == SM8650.machine._replace(tcm_bytes=153 * 2048, hvx_threads=2)
    assert type(machine.tcm_bytes) is type(machine.hvx_threads) is int
    assert not caplog.messages


def test_requests_are_clamped_with_a_warning(caplog):
    assert SM8650.configure(vtcm_mb=64, hvx_threads=9) == SM8650.machine
    assert SM8650.configure(vtcm_mb=1e-6).tcm_bytes == 2048
    assert caplog.messages == [
        "vtcm_mb=64 is more than sm8650 has: using 8",
        "hvx_threads=9 is more than sm8650 has: using 4",
        "vtcm_mb=1e-06 is less than a page: using 2048 bytes",
    ]


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("vtcm_mb", [0, -1, float("nan"), float("inf"), "2", True]),
        ("hvx_threads", [0, -1, 1.5, "2", True]),
        ("performance_mode", ["turbo", "low", 2, None, []]),
    ],
)
def test_nonsense_is_refused(option, values):
    for value in values:
        with pytest.raises(OptionError, match=f"^{option} is "):
            SM8650.configure(**{option: value})


def test_the_wrong_chip_for_a_backend_names_a_right_one():
    for nonsense in ("npu", "", 2):
        with pytest.raises(OptionError, match=r"^backend is "):
            for_backend(SM8650, nonsense)
    with pytest.raises(OptionError, match=r"no dsp backend.*: sm8250$"):
        for_backend(SM8650, "dsp")
    with pytest.raises(OptionError, match=r"no htp backend.*sm8650"):
        for_backend(load_target("865"), "htp")


def test_every_target_has_the_uncalibrated_gpu():
    gpu = load_target("gpu")
    assert gpu.error is None
    assert all(for_backend(target, "gpu") == gpu for target in list_targets())
    low = gpu.configure(performance_mode="low")
    assert low.clock_ghz == gpu.machine.clock_ghz / 2


def test_modes_change_the_clock_and_the_call_and_no_cycles():
    order = ["burst", "sustained_high_performance", "high_performance", "balance", "low_balance"]
    order += ["default", "high_power_saver", "power_saver", "low_power_saver"]
    assert list(SM8650.performance_modes) == order
    burst, *slower = machines = [SM8650.configure(performance_mode=mode) for mode in order]
    clocks = [machine.clock_ghz for machine in machines]
    assert clocks == sorted(clocks, reverse=True)
    assert slower[-1].call_us > burst.call_us
    for machine in slower:
        assert machine.clock_ghz < burst.clock_ghz
        assert machine._replace(clock_ghz=burst.clock_ghz, call_us=burst.call_us) == burst
