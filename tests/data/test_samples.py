"""The data reader: every form gives the same inputs, and a bad sample is named."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.data.dataset import Data
from qcompiler.data.labels import Labels
from tests.support.shared import ROOT

EXAMPLE = str(ROOT / "examples" / "shapes_int8.tflite")
REAL = np.random.default_rng(0).integers(-60, 60, (11, 2, 4, 3)).astype(np.float32) / 2
STORED = (REAL * 2 + 3).astype(np.int8)


def spec(shape=(1, 2, 4, 3), dtype="int8", quantization=(0.5, 3), name="x"):
    return qc.TensorSpec(
        name, shape, np.dtype(dtype), quantization and qc.Quantization(*quantization)
    )


def floats(shape=(1, 2, 4, 3), name="x"):
    return spec(shape, "float32", None, name)


def read(source, given=None, **settings):
    samples = Data(source, **settings).samples([given or spec()])
    return np.concatenate([sample.inputs()[0] for sample in samples])


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(save, suffix, name="d"):
    Path(name, ".ipynb_checkpoints").mkdir(parents=True)
    for stray in (".DS_Store", "Thumbs.db", "notes.txt", "._0.npy", ".ipynb_checkpoints/0.npy"):
        Path(name, stray).write_bytes(b"junk")
    for number, values in enumerate(REAL):
        save(f"{name}/{number}{suffix}", values)
    return name


def listed():
    folder(np.save, ".npy", "my data")
    lines = ["# made today", "", *(f"{n}.npy" for n in range(10)), 'x:="my data/10.npy"']
    Path("my data/list.txt").write_text("\r\n".join(lines), "utf-8-sig")
    return "my data/list.txt"


def refilled():
    buffer = np.empty_like(REAL[0])
    for values in REAL:
        buffer[:] = values
        yield buffer


FORMS = {
    "npy": lambda: folder(np.save, ".npy"),
    "npz": lambda: folder(lambda path, x: np.savez(path, image=x), ".npz"),
    "float raw": lambda: folder(lambda path, x: x.tofile(path), ".raw"),
    "stored raw": lambda: folder(lambda path, x: (x * 2 + 3).astype("i1").tofile(path), ".bin"),
    "stack": lambda: np.save("all.npy", REAL[:, None].astype(">f8")) or "all.npy",
    "Fortran stack": lambda: np.save("all.npy", np.asfortranarray(REAL)) or "all.npy",
    "zipped stack": lambda: np.savez_compressed("all.npz", x=REAL, y=range(11)) or "all.npz",
    "list": listed,
    "array": lambda: STORED,
    "channels first": lambda: REAL.transpose(0, 3, 1, 2),
    "batches": lambda: iter([(REAL[:10], np.arange(10)), (REAL[10:], np.arange(1))]),
    "dicts": lambda: [{"x": values} for values in REAL],
    "one buffer": refilled,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_inputs(form):
    samples = list(Data(FORMS[form]()).samples([spec()]))
    np.testing.assert_array_equal(np.concatenate([s.inputs()[0] for s in samples]), STORED)
    np.testing.assert_array_equal(samples[4].inputs([floats()])[0][0], REAL[4])


def test_quantizing_rounds_away_from_zero_and_saturates():
    given = np.array([[0.25, -0.25, 1e9, -np.inf]])
    assert read(given, spec((1, 4))).tolist() == [[4, 2, 127, -128]]


def test_several_inputs_go_by_name_or_in_order():
    specs = [spec((1, 2), "int32", None, "ids"), floats((1, 1), "mask")]
    np.savez("both.npz", mask=[[0.5], [1.5]], tokens=[[1, 2], [3, 4]])
    for source in ("both.npz", [([1, 2], [0.5]), ((np.array([3, 4]), np.array([1.5])), 7)]):
        ids, mask = list(Data(source).samples(specs, {"tokens": 0}))[1].inputs()
        assert (ids.dtype, ids.tolist(), mask.tolist()) == (np.int32, [[3, 4]], [[1.5]])


def test_a_picture_is_turned_cropped_normalized_and_laid_out():
    pixels = np.zeros((2, 6, 3), np.uint8)
    pixels[:, 2:4] = 255, 51, 0
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save("a.png", exif=exif)
    settings = {"size": 2, "channel_order": "bgr", "mean": [0, 0.2, 0.5], "std": 0.5}
    for source in ("a.png", [Image.fromarray(pixels)], pixels[None]):
        values = read(source, floats((1, 3, 2, 2)), **settings)
        np.testing.assert_allclose(values.reshape(3, 4).T, [[0, 0, 1]] * 4, atol=1e-6)
    assert read("a.png", floats((1, 2, 6, 3)), mean=127.5, std=127.5)[0, 0, 2, 0] == 1
    stored = read("a.png", spec((1, 2, 6, 3), quantization=(1 / 128, 0)))
    np.testing.assert_array_equal(stored[0], pixels.astype(int) - 128)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save("deep.png")
    assert read("deep.png", spec((1, 2, 2, 1), "uint8", None)).max() == 128


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("7.npy", np.zeros(5), {}, r"d/7.npy: it has the shape \[5\], and input 'x' takes int8"),
        ("7.npy", REAL[0] * np.nan, {}, "d/7.npy: it holds NaN"),
        ("7.npy", STORED[0].view(np.uint8), {}, "d/7.npy: it holds uint8.*give mean and std"),
        ("7.npy", np.full((2, 4, 3), None), {}, "d/7.npy: it holds pickled objects"),
        ("7.npy", b"\x93NUMPY", {}, "cannot read d/7.npy"),
        ("7.npy", b"\x93NUMPY\1\0\3\0{(\n", {}, "d/7.npy: its header is damaged"),
        ("7.npz", b"PK", {}, "cannot read d/7.npz"),
        ("7.raw", b"abc", {}, "d/7.raw: it has 3 bytes, and input 'x' takes 24"),
        ("7.jpg", b"abc", {}, "d/7.jpg: cannot read it as a picture"),
        ("7.png", Image.new("RGB", (4, 2)), {}, "d/7.png: .* give the mean and std"),
        ("7.png", Image.new("RGB", (4, 2)), {"size": 1}, "size makes it 1x2"),
        ("7.npy", REAL[0], {"mean": 0.5}, "apply only to pictures"),
        ("7.txt", b"abc", {}, "d has no samples"),
    ],
)
def test_a_bad_sample_is_named(name, content, settings, message):
    Path("d").mkdir()
    if isinstance(content, bytes):
        Path("d", name).write_bytes(content)
    else:
        np.save(f"d/{name}", content) if name.endswith("npy") else content.save(f"d/{name}")
    with pytest.raises(qc.InputError, match=message.replace("d/", ".*d/")):
        read("d", **settings)


def test_an_archive_with_a_password_is_refused():
    np.savez("all.npz", x=REAL)
    content = bytearray(Path("all.npz").read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    Path("all.npz").write_bytes(content)
    with pytest.raises(qc.InputError, match=r"cannot read .*all\.npz: .*password"):
        read("all.npz")


def labels_of(source, count=3, **settings):
    data = Data(source, **settings)
    return [sample.label for sample in Labels(data, count).attach(data.samples([spec()]))]


@pytest.fixture
def pets():
    for name in ("cat/b.npy", "dog/a.npy", "eel/c.npy"):
        Path("pets", name).parent.mkdir(parents=True)
        np.save(f"pets/{name}", REAL[0])
    return "pets"


@pytest.mark.parametrize(
    "text",
    [
        "a.npy,0\nb.npy,2\nc.npy,1\n",
        "\ufeffMy labels, today\r\n\r\nNote;Label;File Name\r\n;2.0;b\r\nx;0;a\r\n;1;c\r\n;;\r\n",
        "val\\dog\\a.npy\t0\nval\\cat\\b.npy\t2\nval\\eel\\c.npy\t1",
        "dog/a.npy 0\ncat/b.npy 2\neel/c.npy 1\n",
        "image,class\na.npy,ant\nb.npy,wasp\nc.npy,bee\n",
        "label\n2\n0\n1\n",
        "Datei;Klasse\na;0,0\nb;2.000000e+00\nc;1\n",
    ],
)
def test_labels_come_from_a_table(pets, text):
    Path("pets/labels.csv").write_text(text, "utf-8")
    assert labels_of(pets) == [2, 0, 1]


def test_accents_match_in_either_spelling(pets):
    Path("pets/cat/b.npy").rename("pets/cat/cafe\u0301.npy")
    assert labels_of(pets, labels={"caf\xe9": 2, "a": 0, "c": 1}) == [2, 0, 1]


def test_a_namesake_in_another_folder_takes_no_label(pets):
    Path("pets/dog/a.npy").rename("pets/dog/b.npy")
    with pytest.raises(qc.InputError, match=r"dog/b\.npy: the given table has no label for it"):
        labels_of(pets, labels={"cat/b.npy": 0, "eel/c.npy": 2})
    with pytest.raises(qc.InputError, match=r"may be pets/cat/b\.npy too"):
        labels_of(pets, labels={"b.npy": 0, "c.npy": 2})


def test_labels_come_from_folders_or_with_the_samples(pets):
    assert labels_of(pets) == [0, 1, 2]
    assert labels_of(pets, 4, classes=["eel", "fox", "cat", "dog"]) == [2, 3, 0]
    with pytest.warns(UserWarning, match="3 folders cannot name the model's 1000 classes"):
        assert labels_of(pets, 1000) == [None] * 3
    assert labels_of([(REAL[:2], np.eye(3)[[2, 1]]), (REAL[2], 0)]) == [2, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.npy,0\nb.npy,2\n", "c.npy: l.csv has no label for it"),
        ("a.npy,0\nb.npy,3\nc.npy,1", "b.npy: its label '3', from l.csv, is no number from 0 to 2"),
        ("a.npy,0\na.npy,1\n", "line 2 gives a.npy a second label"),
        ("a.npy,ant\nb.npy,bee\nc.npy,bee", "its label 'bee'.*--classes"),
        ("0\n1\n2\n0\n", "4 labels for 3 samples"),
        ("a.npy,0,1\n", "more than two columns"),
    ],
)
def test_doubtful_labels_are_refused(pets, text, message):
    Path("l.csv").write_text(text)
    with pytest.raises(qc.InputError, match=message):
        labels_of(pets, labels="l.csv")


def test_run_and_verify_take_real_samples(capsys):
    context = qc.compile(EXAMPLE)
    stored = np.stack([np.load(path) for path in sorted(ROOT.glob("examples/inputs/*.npy"))[:2]])
    np.save("real.npy", stored / 128)
    assert main(["run", EXAMPLE, "--data", "real.npy", "-o", "out"]) == 0
    scale, zero_point = context.outputs[0].quantization
    expected = [context.run(x.reshape(1, 32, 32, 3))[0].astype(int) - zero_point for x in stored]
    np.testing.assert_array_equal(np.load("out/output_0.npy"), np.float32(expected) * scale)
    assert Path("out/samples.csv").read_text().split()[2] == "1,real.npy[1]"
    assert main(["run", EXAMPLE, "--data", "out", "-o", "out"]) == 1
    assert "would replace the input" in capsys.readouterr().err
    assert main(["verify", EXAMPLE, "--data", "real.npy"]) == 0
    assert "on real.npy[0], the worst of 2 samples" in capsys.readouterr().out
    assert qc.verify(EXAMPLE, data=stored / 128, limit=1).sample == "data[0]"
