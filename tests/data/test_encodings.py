"""From bytes to text: Unicode in silence, and anything else by name or with a warning."""

import pytest

from fedpriv import InputError
from fedpriv.data import encoding
from fedpriv.data.origin import ReadOptions
from fedpriv.deploy.device.local_data import LocalData
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.errors import InputWarning

pytestmark = pytest.mark.filterwarnings("error::fedpriv.errors.InputWarning")
POLISH = "user,text\nŁukasz,dzień dobry one\n".encode("cp1250")
TURKISH = "user,text\nAyşe,teşekkür ederim one\n".encode("cp1254")


@pytest.mark.parametrize(
    ("content", "name", "user"), [(POLISH, "cp1250", "Łukasz"), (TURKISH, "cp1254", "Ayşe")]
)
def test_an_assumed_encoding_is_warned_of_also_from_the_cache(
    cli, save, words_in, content, name, user
):
    path = save(content)
    for _ in range(2):
        status, _, err = cli("data", path, "--quiet")
        assert status == 0
        assert f"Warning: {path} is not Unicode, and was read as cp1252" in err
        assert "--encoding" in err
    assert words_in(path, users=[user], encoding=name) == {user: "? ? one"}


def test_a_simulation_warns_of_an_assumed_encoding(cli, flags, tiny, corpus, save):
    path = save(corpus.read_bytes() + '{"user": "Ayşe", "text": "merhaba"}'.encode("cp1254"))
    status, _, err = cli("simulate", *flags(tiny | {"data": path, "rounds": 1}), "--quiet")
    assert (status, err.count("read as cp1252")) == (0, 1)


def test_a_device_warns_of_an_assumed_encoding(save, tmp_path):
    paths = [save(POLISH, "notes.txt")]
    text = OwnData(paths=paths, options=ReadOptions(), user=None, cache=tmp_path / "cache")
    with pytest.warns(InputWarning, match=r"cp1252.*`encoding`"):
        LocalData(text)


def test_many_files_share_one_warning_and_the_cache_keeps_no_name(
    save, words_in, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEDPRIV_CACHE", str(tmp_path / "cache"))
    for user in ("annabel", "bob", "carl"):
        save("un café one".encode("cp1252"), f"people/{user}.txt")
    with pytest.warns(InputWarning, match="annabel.txt, like 2 more") as caught:
        words_in(tmp_path / "people", users=["annabel", "bob", "carl"])
    assert len(caught) == 1
    assert not any(b"annabel" in file.read_bytes() for file in tmp_path.glob("cache/*/*"))


def test_an_accent_far_into_a_western_file_is_read(save, words_in):
    content = "user,text\n" + f"7,{'!' * 999}\n" * 1100 + "NA,café\n"
    with pytest.warns(InputWarning, match="cp1252"):
        assert words_in(save(content.encode("cp1252"))) == {"NA": "café"}


@pytest.mark.parametrize("name", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("block", range(64, 80, 4))
def test_unicode_is_recognised_wherever_the_sample_ends(save, words_in, monkeypatch, name, block):
    monkeypatch.setattr(encoding, "_BLOCK", block)
    content = "user,text\n" + "7,café \U0001f60a мир\n" * block
    assert words_in(save(content.encode(name))) == {"7": " ".join(["café мир"] * block)}


@pytest.mark.parametrize(
    "noise", ["\u00a0" * 9, "¯\\_(ツ)_/¯", "°±§ ×÷", "Ã©Ã¨", "e\u0301\u0302\u0303" * 9]
)
def test_one_users_odd_characters_leave_utf8_as_it_is(save, words_in, noise):
    found = words_in(save(f"user,text\n7,{noise}\nNA,café\n"))
    assert found["NA"] == "café"


@pytest.mark.parametrize(("text", "words"), [("ಠ_ಠ\n", "?"), ("don\u00b4t\n", "don't")])
def test_valid_utf8_is_utf8_even_where_the_detector_prefers_another_encoding(
    save, words_in, text, words
):
    assert words_in(save(text, "7.txt"), format="text") == {"7": words}


@pytest.mark.parametrize("padding", [0, 1 << 20])
def test_one_users_stray_byte_never_has_the_others_read_as_cp1252(save, words_in, padding):
    stray, sound = b"7,caf\xe9\n", "NA,café\n".encode()
    for first, last in [(stray, sound), (sound, stray)]:
        path = save(b"user,text\n" + first + b"7,!\n" * (padding // 4) + last)
        with pytest.raises(InputError, match="`encoding`"):
            words_in(path)
