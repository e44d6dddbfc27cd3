import pytest

from qcompiler.errors import OptionError
from qcompiler.targets import load_target

FIGURES = load_target("sm8650").machine._replace(clock_ghz=1.5, call_us=50.0)._asdict()
TEXT = """# Café
format = 1
name = "mine"
title = "My chip"
backend = "htp"
architecture = "v99"

[estimated]
""" + "".join(f"{name} = {str(value).lower()}\n" for name, value in FIGURES.items())


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_target(str(path))

    return load


def test_a_users_file(load):
    assert load(TEXT).error is None
    target = load(
        TEXT.replace("clock_ghz = 1.5\n", "")
        + "[fitted]\nclock_ghz = 2\n[error]\nmedian = 0.1\np90 = 0.25\n"
        + "[performance_modes]\nbalance = { clock = 0.5, wake_us = 7 }\n"
    )
    assert target.machine._asdict() == FIGURES | {"clock_ghz": 2.0}
    assert (target.grades["clock_ghz"], target.grades["call_us"]) == ("fitted", "estimated")
    assert (target.error.median, target.error.p90) == (0.1, 0.25)
    balanced = target.configure(performance_mode="balance")
    assert (balanced.clock_ghz, balanced.call_us) == (1, 57)


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", " \t\n\n"), TEXT.rstrip()],
    ids=["bom", "crlf", "spaces", "unended"],
)
def test_it_reads_alike_however_it_was_saved(load, saved):
    assert load(saved) == load(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 3\nnovelty = 1", "format 3, which is newer"),
        ("format = 1", "", "missing required field `format`"),
        ('backend = "htp"', "", "it needs a backend"),
        ('backend = "htp"', 'like = "sm9999"', "no target is called 'sm9999'"),
        ("[estimated]", "[cpu]\nghz = 3\n[estimated]", "has no figure called 'ghz'"),
        ("[estimated]", "[guessed]", "unknown field `guessed`"),
        ('"htp"', '"npu"', "'npu': choose from htp, dsp, gpu"),
        ('"htp"', '"gpu"', "a gpu must have tcm_bytes = 0"),
        ("clock_ghz = 1.5", "clock_ghz = 1,5", "line 14.*'clock_ghz = 1,5'"),
        ("clock_ghz = 1.5", "clock_ghz =\xa01.5", r"line 14.*=\\xa01.5"),
        ("clock_ghz = 1.5", "", "it lacks clock_ghz"),
        ("clock_ghz = 1.5", "clock_mhz = 1.5", "'clock_mhz': did you mean clock_ghz"),
        ("clock_ghz = 1.5", 'clock_ghz = "1.5"', "clock_ghz is '1.5', and must be a number"),
        ("clock_ghz = 1.5", "clock_ghz = nan", "clock_ghz is nan, and must be from"),
        ("clock_ghz = 1.5", "clock_ghz = 0", "clock_ghz is 0.0, and must be from"),
        ("hmx_int8_macs = ", "hmx_int8_macs = 0 #", "hmx_int8_macs is 0.0"),
        ("has_hmx = true", "has_hmx = 1", "must be true or false"),
        ("hvx_threads = 4", "hvx_threads = 4.5", "must be a whole number"),
        ("tcm_bytes = 8388608", "tcm_bytes = 8", "must be whole pages of 2048"),
        ("[estimated]", "[fitted]\ncall_us = 1\n[estimated]", r"both \[fitted\] and \[estimated\]"),
        ("[estimated]", "[performance_modes.x]\nclock = 1\n[estimated]", "mode is called 'x'"),
    ],
)
def test_a_fault_names_the_file_and_the_field(load, old, new, message):
    with pytest.raises(OptionError, match=f"mine.toml: .*{message}"):
        load(TEXT.replace(old, new))


def test_files_that_cannot_be_read(load, tmp_path):
    with pytest.raises(OptionError, match="save it as UTF-8"):
        load(TEXT.encode("utf-16"))
    with pytest.raises(OptionError, match="cannot read the target file missing"):
        load_target("missing.toml")
    with pytest.raises(OptionError, match="not a small text file"):
        load_target(tmp_path)
