"""From files to pixels, classes and characters."""

import io
import json
import pickle

import datasets
import numpy as np
import pytest
from PIL import Image

from fedpriv import InputError
from fedpriv.data.alphabet import Alphabet
from fedpriv.data.holdout import user_key
from fedpriv.data.images.labels import Label, class_numbers, found_classes, read_label
from fedpriv.data.images.pixels import ImageSize, decode_image
from fedpriv.data.images.store import prepare_images
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.errors import InputWarning
from fedpriv.federation.workers.shipping import pack

GREY = [[0, 51], [102, 255]]
SPEECH = "Now is the winter of our discontent made glorious summer by this sun of York"


def read(*data, size=None, **options):
    return prepare_images(data, ReadOptions(**options), ImageSize.parse(size))


def test_every_form_of_an_image_gives_the_same_pixels(png):
    forms = [png(GREY), GREY, [0, 0.2, 0.4, 1.0], [GREY], np.array(GREY)[:, :, None].tolist()]
    assert [decode_image(form, None).tolist() for form in forms] == [[GREY]] * 5


def test_colours_come_first_and_in_the_order_red_green_blue(png):
    assert decode_image(png([[[1, 2, 3], [4, 5, 6]]]), None).tolist() == [
        [[1, 4]],
        [[2, 5]],
        [[3, 6]],
    ]


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("dtype", "kind", "factor"),
    [("i4", "TIFF", 1), ("u2", "PNG", 1), ("u2", "PNG", 16), ("u2", "PNG", 257)],
)
def test_wide_integers_are_scaled_by_their_own_range(dtype, kind, factor):
    image = Image.fromarray(np.array(GREY, dtype) * factor)
    assert decode_image(encoded(image, kind), None).tolist() == [GREY]


def test_what_is_transparent_lies_on_grey(png):
    strokes = [[[0, 0, 0, 255], [0, 0, 0, 0], [255, 255, 255, 255]]]
    palette = Image.frombytes("P", (3, 1), bytes([2, 1, 0]))
    palette.putpalette([255] * 3 + [0] * 6)
    with_alpha = [png(strokes), strokes, png(np.array(strokes)[:, :, 2:])]
    for form in (*with_alpha, encoded(palette, transparency=1)):
        assert decode_image(form, ImageSize(1, 3, 1)).tolist() == [[[0, 128, 255]]]
    assert decode_image(encoded(palette), None).tolist() == [[[0, 0, 255]]] * 3


def test_plain_images_and_flat_colours_get_a_warning(png, parquet):
    plain = png(np.zeros((2, 2)))
    with pytest.warns(InputWarning, match="one plain colour"):
        read(parquet({"img": [plain, png(GREY), plain], "user": [1] * 3, "label": [0] * 3}))
    with pytest.warns(InputWarning, match="height × width × channels"):
        store = read(parquet({"img": [list(range(6))], "user": [1], "label": [0]}), size="1x2x3")
    assert store.pixels.tolist() == [[[[0, 3]], [[1, 4]], [[2, 5]]]]


def test_parquet_leaf_and_a_dataset_agree(png, parquet, tmp_path):
    columns = {"img": [png(GREY)], "user": [7], "label": [1]}
    leaf = {"users": ["7"], "user_data": {"7": {"x": [[0.0, 0.2, 0.4, 1.0]], "y": [1]}}}
    (tmp_path / "all.json").write_text(json.dumps(leaf))
    (tmp_path / "one.png").write_bytes(png(GREY))
    by_path = datasets.Dataset.from_dict(columns | {"img": [str(tmp_path / "one.png")]})
    for source in (
        parquet(columns),
        tmp_path / "all.json",
        datasets.Dataset.from_dict(columns | {"img": [Image.fromarray(np.uint8(GREY))]}),
        by_path.cast_column("img", datasets.Image()),
    ):
        store = read(source)
        assert store.pixels.tolist() == [[GREY]]
        assert store.keys.tolist() == [user_key("7")]
        assert store.labels == [Label(1, None)]


def test_images_reach_workers_as_a_path_and_other_machines_whole(drawings, parquet):
    store = read(parquet(drawings(range(30))))
    assert len(pickle.dumps(store)) < 500 < store.pixels.nbytes
    packed = pack(store, None, portable=True)
    (store.folder / "pixels.npy").unlink()
    assert (packed.open().pixels == store.pixels).all()


def test_no_image_decides_the_size_of_another(png, parquet):
    path = parquet({"image": [png(GREY), png(np.full((4, 3, 3), 9))], "y": [0, 1], "user": [1, 2]})
    with pytest.raises(InputError, match=r"row 2, is 4x3x3, and those before it are 2x2x1"):
        read(path)
    assert read(path, size="2x2x1").pixels.tolist() == [[GREY], [[[9, 9], [9, 9]]]]


def test_an_undecodable_image_is_named_or_skipped(png, parquet):
    cut_short = png(np.arange(400).reshape(20, 20) % 251)[:60]
    path = parquet({"image": [png(GREY), cut_short], "label": [0, 1], "user": ["a", "b"]})
    with pytest.raises(InputError, match=r"row 2, is damaged.*`skip_broken`"):
        read(path)
    with pytest.warns(InputWarning, match="cannot be decoded"):
        assert read(path, skip_broken=True).keys.tolist() == [user_key("a")]


def test_one_person_is_one_user_as_in_text(png, parquet):
    columns = {"image": [png(GREY)] * 4, "label": [0] * 4, "user": ["é", " e\u0301", None, "b"]}
    assert read(parquet(columns)).owners.tolist() == [0, 0, 1]


def test_labels_find_their_class_by_name_before_number():
    labels = [Label(0, "dog"), Label(None, "cat"), Label(1, None)]
    assert class_numbers(labels, ["cat", "dog"]) == [1, 0, 1]
    assert found_classes([Label(None, "10"), Label(None, "9")]) == ["9", "10"]
    with pytest.raises(InputError, match="'dog' is not among"):
        class_numbers(labels, ["cat", "cow"])


def test_numbers_find_the_classes_that_are_named_after_them():
    minus_one, one, two = (read_label(number, None, "file") for number in (-1, 1, 2))
    assert class_numbers([one, two], ["1", "2", "3"]) == [0, 1]
    assert class_numbers([minus_one, one], ["-1", "0", "1"]) == [0, 2]
    assert class_numbers([one, two], ["0", "1", "A"]) == [1, 2]
    assert class_numbers([Label(0, "1"), Label(1, "2")], ["0", "1"], ["1", "2"]) == [0, 1]
    with pytest.raises(InputError, match="label -1 is not among"):
        class_numbers([minus_one], ["cat", "dog"])
    with pytest.raises(InputError, match="list them all as `classes`"):
        found_classes([minus_one, one])


def texts(path, **options):
    alphabet = Alphabet()
    store = prepare([path], ReadOptions(running_text=True, **options), alphabet)
    spelt = (
        "".join(alphabet.spell(packed // 2) or "?" for packed in store.words(user))
        for user in range(len(store))
    )
    return dict(zip(store.keys.tolist(), spelt, strict=True))


def test_a_users_rows_are_one_text(parquet):
    path = parquet({"user": ["a", "b", "a", "a"], "text": ["Hi!", "Yes", "né\r\n", "no"]})
    assert texts(path) == {user_key("a"): "Hi!\nn?\nno", user_key("b"): "Yes"}


def test_sliding_windows_count_once_whoever_writes_between_them(parquet, tmp_path):
    speeches = {"a": SPEECH, "b": SPEECH[::-1]}
    rows = [(u, s[i : i + 20], s[i + 20]) for i in range(56) for u, s in speeches.items()]
    table = parquet(dict(zip(("character_id", "x", "y"), zip(*rows, strict=True), strict=True)))
    leaf = {user: {"x": [x for u, x, _ in rows if u == user]} for user in speeches}
    (tmp_path / "leaf.json").write_text(json.dumps({"user_data": leaf}))
    expected = {user_key(user): speech[:-1] for user, speech in speeches.items()}
    assert texts(table) == expected
    assert texts(tmp_path / "leaf.json") == expected


def test_shuffled_windows_get_a_warning(parquet):
    windows = [(SPEECH * 4)[i : i + 80] for i in range(200, 0, -1)]
    with pytest.warns(InputWarning, match="sliding windows out of order"):
        texts(parquet({"character_id": ["a"] * 200, "x": windows}))


def test_text_without_authors_is_dealt_out_evenly(parquet):
    dealt = texts(parquet({"text": ["x" * 2400]}), public=True, partitions=3)
    assert list(map(len, dealt.values())) == [800] * 3
