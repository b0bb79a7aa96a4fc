import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedspan.core.errors import DataError, SettingError
from fedspan.data.datasets import load_dataset, read_dataset, read_glove, vocabulary
from tests.data.support import idx_bytes

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.array([1, 2, 2, 3], np.uint8)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def idx_files(prefix="", test="t10k"):
    return {
        f"{prefix}train-images-idx3-ubyte.gz": gzip.compress(idx_bytes(PIXELS)),
        f"{prefix}train-labels-idx1-ubyte": idx_bytes(LABELS),
        f"{prefix}{test}-images.idx3-ubyte": idx_bytes(PIXELS[:1]),
        f"{prefix}{test}-labels.idx1-ubyte": idx_bytes(LABELS[:1]),
    }


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "png")
    return content.getvalue()


def leaf(**users):
    return json.dumps({"user_data": {u: {"x": x, "y": y} for u, (x, y) in users.items()}})


def npz(**arrays):
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    return content.getvalue()


def cifar(*labels):
    return bytes(labels) + bytes([10] * 1023 + [11] + [20] * 1024 + [30] * 1024)


def test_idx(tmp_path):
    dataset = load_dataset("fashion-mnist", write(tmp_path, idx_files("raw/")))
    np.testing.assert_array_equal(dataset.train.X, PIXELS[:, None])
    assert (dataset.train.y.tolist(), len(dataset.test)) == ([1, 2, 2, 3], 1)
    assert dataset.classes[1] == "Trouser"


def test_emnist_is_turned_upright_and_its_letters_count_from_zero(tmp_path):
    write(tmp_path, idx_files("emnist-letters-", "test") | idx_files("emnist-digits-", "test"))
    letters = load_dataset("emnist-letters", tmp_path)
    np.testing.assert_array_equal(letters.train.X[:, 0], PIXELS.mT)
    assert [letters.classes[y] for y in letters.train.y] == list("abbc")
    assert load_dataset("emnist-digits", tmp_path).train.y.tolist() == [1, 2, 2, 3]
    with pytest.raises(DataError, match="several IDX data sets"):
        read_dataset(tmp_path)


def test_cifar10_from_its_archive(tmp_path):
    files = {"data_batch_2.bin": cifar(1), "data_batch_1.bin": cifar(0), "test_batch.bin": cifar(1)}
    write(tmp_path / "bin", files | {"batches.meta.txt": "airplane\nautomobile\n\n"})
    (tmp_path / "cifar10").mkdir()
    with tarfile.open(tmp_path / "cifar10" / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "bin", "cifar-10-batches-bin")
    dataset = load_dataset("cifar10", tmp_path)
    assert (dataset.train.y.tolist(), dataset.classes) == ([0, 1], ("airplane", "automobile"))
    assert dataset.test.X[0, :, 31, 31].tolist() == [11, 20, 30]


def test_cifar100_has_fine_and_coarse_labels(tmp_path):
    write(tmp_path, {"train.bin": cifar(4, 99) + cifar(0, 7), "test.bin": cifar(4, 99)})
    assert load_dataset("cifar100", tmp_path).train.y.tolist() == [99, 7]
    assert read_dataset(tmp_path, coarse=True).train.y.tolist() == [4, 0]


def test_leaf_images_and_tweets(tmp_path):
    image = [n % 256 / 255 for n in range(784)]
    part = leaf(ann=([image], [61]), nobody=([], []))
    write(tmp_path, {"f/train/a.json": part, "f/test/a.json": part, "f/all_data/a.json": "{"})
    femnist = load_dataset("femnist", tmp_path / "f")
    assert femnist.train.X[0, 0, 1, :2].tolist() == [28, 29]
    assert (femnist.test.groups.tolist(), femnist.classes[61]) == (["ann"], "z")
    tweets = leaf(bo=([["1", "date", "query", "bo", "So good", "training"]], ["1"]))
    sent140 = read_dataset(write(tmp_path, {"s.JSON": tweets}) / "s.JSON")
    assert (sent140.train.X.tolist(), sent140.train.y.tolist()) == (["So good"], [1])


@pytest.mark.parametrize("last", ["train", "sampled_data"])
def test_leafs_own_folder_gives_its_last_output_and_not_its_raw_images(tmp_path, last):
    files = {
        "femnist/data/all_data/all_data_0.json": leaf(ann=([[1.0], [2.0]], [0, 1])),
        f"femnist/data/{last}/all_data_0_niid_05.json": leaf(ann=([[2.0]], [1])),
        "femnist/data/raw_data/by_class/30/hsf_0/a.png": png(PIXELS[0]),
    }
    write(tmp_path, files)
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "femnist", "femnist")
    for path in ("femnist", "femnist/data", "all.tar"):
        assert read_dataset(tmp_path / path).train.X.tolist() == [[2.0]]
    assert load_dataset("femnist", tmp_path).train.X.tolist() == [[2.0]]


def test_folders_of_images(tmp_path):
    colour = np.full((2, 3, 3), (1, 2, 3), np.uint8)
    files = {"train/10/a.png": png(colour), "train/9/b.PNG": png(PIXELS[0])}
    files |= {"val/9/c.png": png(PIXELS[1].astype(np.uint16) * 256), "train/9/._b.png": "junk"}
    dataset = read_dataset(write(tmp_path, files))
    assert (dataset.classes, dataset.train.y.tolist()) == (("9", "10"), [1, 0])
    assert dataset.train.X[0, :, 0, 0].tolist() == [1, 2, 3]
    np.testing.assert_array_equal(dataset.test.X[0], np.stack([PIXELS[1]] * 3))
    assert dataset.train.groups is None
    assert read_dataset(tmp_path, size=(4, 5)).train.X.shape == (2, 3, 4, 5)


def test_a_class_may_be_called_train_as_in_cifar_100(tmp_path):
    names = [f"{part}/{label}/a.png" for part in ("train", "test") for label in ("tank", "train")]
    dataset = read_dataset(write(tmp_path, dict.fromkeys(names, png(PIXELS[0]))))
    assert dataset.classes == ("tank", "train")
    assert dataset.train.y.tolist() == dataset.test.y.tolist() == [0, 1]


def test_folders_above_the_classes_are_groups(tmp_path):
    files = dict.fromkeys(("north/cat/1.png", "south/dog/1.png"), png(PIXELS[0]))
    dataset = read_dataset(write(tmp_path, files))
    assert (dataset.train.groups.tolist(), dataset.test) == (["north", "south"], None)


def test_npz(tmp_path):
    arrays = npz(X=np.zeros((2, 8, 9, 3), np.uint8), kind=["dog", "cat"], writer=[7.0, 8.0])
    dataset = read_dataset(write(tmp_path, {"d.npz": arrays}) / "d.npz", y="kind")
    assert (dataset.train.X.shape, dataset.train.y.tolist()) == ((2, 3, 8, 9), [1, 0])
    assert (dataset.classes, dataset.train.groups.tolist()) == (("cat", "dog"), ["7", "8"])
    with pytest.raises(SettingError, match="must be one of x, y, group, not 'size'"):
        read_dataset(tmp_path / "d.npz", size=3)


def test_sentences(tmp_path):
    write(tmp_path, {"s.csv": 'Source;Text;Label\nNA;"Good; cheap";10\nb;NA;9\n'})
    dataset = read_dataset(tmp_path / "s.csv")
    assert dataset.train.X.tolist() == ["Good; cheap", "NA"]
    assert (dataset.train.y.tolist(), dataset.train.groups.tolist()) == ([1, 0], ["NA", "b"])


def test_a_label_in_another_letter_case_is_no_new_class(tmp_path):
    write(tmp_path, {"s.csv": "text,label\na,good\nb,bad\nc,good\nd,Good\n"})
    with pytest.warns(UserWarning, match="count as one level"):
        dataset = read_dataset(tmp_path / "s.csv")
    assert (dataset.classes, dataset.train.y.tolist()) == (("bad", "good"), [1, 0, 1, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.md": "x"}, "no data set in a known format"),
        (idx_files() | {"train-labels-idx1-ubyte": idx_bytes(LABELS)[:-1]}, "truncated"),
        (idx_files() | {"train-labels-idx1-ubyte": idx_bytes(LABELS[:3])}, "4 train images"),
        ({"train-labels-idx1-ubyte": b"\0\0\x08\x02" + b"\xff" * 8}, "4294967295 × 4294967295"),
        ({"train-labels-idx1-ubyte": "<html>"}, "not an IDX file"),
        ({"data_batch_1": b"\x80\x02"}, "pickled, which is never opened"),
        ({"data_batch_1.bin": cifar(0)[:-1]}, "whole CIFAR records"),
        ({"a.json": "[" * 100_000}, "nested too deeply"),
        ({"a.json": '{"user_data": '}, "not valid JSON"),
        ({"a.json": "[]"}, "no 'user_data'"),
        ({"a.json": leaf(u=([[1], [1, 2]], [0, 1]))}, "user 'u'"),
        ({"a.json": leaf(u=([[1], [2]], [0]))}, "2 examples, but 1 labels"),
        ({"cat/a.png": "no image"}, "cat/a.png .* not an image"),
        ({"a.png": png(PIXELS[0])}, "folder of a class"),
        (dict.fromkeys(["train/c/a.png", "test/a.png"], png(PIXELS[0])), "test/a.png .* a class"),
        (dict.fromkeys(["train/train/a.png", "test/test/a.png"], png(PIXELS[0])), "of a class"),
        ({"c/a.png": png(PIXELS[0]), "c/b.png": png(PIXELS[0].T)}, "2 × 3 but c/b.png is 3 × 2"),
        ({"d/" * 18 + "a.png": ""}, "nested more than 16 deep"),
        ({"d.npz": npz(x=np.array([{}]), y=[0])}, "pickled objects"),
        ({"d.npz": npz(a=[1], b=[0])}, "say which of a, b is x"),
        ({"d.npz": npz(x=[1], y=[0])[:-30]}, "truncated or damaged"),
        ({"d.csv": "text,label\n" + "a,1\n" * 30 + "b,oops"}, "row 32 .* labels are numbers"),
        ({"d.csv": "text,label\n,1\n"}, "column 'text' of .* is empty"),
        ({"d.csv": "text,label\nfine,1\nlost,\n"}, "row 3 of .* has no 'label'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_one_line(files, message, tmp_path):
    write(tmp_path, files)
    single = [tmp_path / name for name in files if name.startswith("d.")]
    with pytest.raises(DataError, match=message):
        read_dataset(single[0] if single else tmp_path)


def test_glove(tmp_path):
    text = "\ufeff3 2\r\ngood 1 2\rnot 3 -4e0\r\n\r\n. . . 5 6\r\n! 7 8\r\n"
    write(tmp_path, {"g.txt.gz": gzip.compress(text.encode())})
    assert read_glove(tmp_path / "g.txt.gz").words[2:] == ("good", "not", ". . .", "!")
    texts = ["Isn’t GOOD.", "", "good " * 9]
    glove = read_glove(tmp_path / "g.txt.gz", vocabulary(texts) - {"."})
    assert glove.vectors.tolist() == [[0, 0], [2, -1], [1, 2], [3, -4]]
    assert glove.encode(texts, length=4).tolist() == [[0, 1, 3, 2], [0] * 4, [2] * 4]


@pytest.mark.parametrize("line", ["b 1.0", "b 1.0 2.0 3.0", "b 1.0 x", "b 1.0 nan"])
def test_a_bad_line_of_glove_is_named(line, tmp_path):
    with pytest.raises(DataError, match=r"line 2 of .* followed by 2 numbers"):
        read_glove(write(tmp_path, {"g.txt": f"a 1.0 2.0\n{line}\n"}) / "g.txt")


@pytest.mark.parametrize(
    ("name", "shape", "groups"),
    [
        ("formats/leaf_femnist", (659, 1, 28, 28), 5),
        ("formats/leaf_sent140_sample.json", (620,), 86),
        ("images/femnist_sample.npz", (14708, 1, 28, 28), 105),
        ("text/sentiment_sentences.csv", (3000,), 3),
    ],
)
def test_published_files(name, shape, groups, shared_data):
    train = read_dataset(shared_data / name).train
    assert (train.X.shape, len(set(train.groups))) == (shape, groups)


def test_fashion_mnist_as_debian_ships_it():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("dataset-fashion-mnist is not installed")
    dataset = load_dataset("fashion-mnist", "/usr/share/datasets")
    assert np.bincount(dataset.train.y).tolist() == [6000] * 10
    assert dataset.train.X.mean() / 255 == pytest.approx(0.2860, abs=1e-4)
