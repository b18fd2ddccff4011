import json
import os
import zipfile

import pytest

from nexus.errors import InvalidRequest
from nexus.runner.data.files import File, loads, path_within
from nexus.shipping import selection
from nexus.shipping.archive import archive_of

DIGEST = "a" * 64


def write(folder, *names, **contents):
    for name, content in {**dict.fromkeys(names, "x"), **contents}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def test_hidden_and_ignored_files_environments_and_data_folders_are_never_shipped(tmp_path):
    write(tmp_path, **{".git/info/exclude": "mine.txt", ".gitignore": "*.log\n/project/raw/\n"})
    shipped = ["main.py", "lib/keep.log", "lib/model.py", "data/small.csv"]
    left = [".env", "lib/.aws/key", "a.log", "mine.txt", "raw/big.bin", "secret.txt", "lib/__pycache__/m.pyc"]
    left += ["env/pyvenv.cfg", "env/lib/x.py", "conda/conda-meta/x", "state/signing-keys", "state/objects/x"]
    ignores = {".nexusignore": "\ufeffsecret.txt\r\n!.env\r\n", "lib/.gitignore": "!keep.log"}
    folder = write(tmp_path / "project", *shipped, *left, "notes.ipynb", "attached.bin", **ignores)
    for name, target in {
        "alias.py": "main.py",
        "key": ".env",
        "outside": "../.gitignore",
        "loop": ".",
    }.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")

    archive = archive_of(folder, [str(folder / "attached.bin")])

    with zipfile.ZipFile(archive.path) as packed:
        assert packed.namelist() == sorted([*shipped, "alias.py"])


def test_the_digest_goes_by_names_and_contents_even_for_an_edit_within_one_tick(tmp_path):
    first, second = (write(tmp_path / name, "a.py", "b/c.py") for name in ("first", "second"))
    os.utime(second / "a.py", (0, 0))
    before = archive_of(first).sha256

    assert archive_of(second).sha256 == before
    assert archive_of(write(first, **{"a.py": "y"})).sha256 != before


def test_too_much_code_is_refused_by_naming_the_culprit(tmp_path, monkeypatch):
    with (write(tmp_path, "a.py") / "weights.bin").open("wb") as file:
        file.truncate(selection.MAX_BYTES)
    with pytest.raises(InvalidRequest, match=r"larger than 100 MB. weights.bin has 100 MB"):
        archive_of(tmp_path)
    monkeypatch.setattr(selection, "MAX_FILES", 2)
    with pytest.raises(InvalidRequest, match="many in images"):
        archive_of(write(tmp_path, "images/1", "images/2"))


@pytest.mark.parametrize(
    "name", ["../up", "/etc/passwd", "a/../../b", "a\\..\\b", "a//b", "a\nb", ".", "x" * 256]
)
def test_a_name_cannot_leave_its_folder(name):
    document = json.dumps({"$file": f"sha256:{DIGEST}/{name}"})

    with pytest.raises(ValueError, match=r"cannot name a file|too long"):
        File("data", name)
    assert loads(document, pytest.fail) == json.loads(document)


def test_a_link_does_not_lead_a_download_out_of_its_folder(tmp_path):
    (write(tmp_path / "inside", "x") / "plots").symlink_to(tmp_path)

    with pytest.raises(OSError, match="through a symbolic link"):
        path_within(str(tmp_path / "inside"), "plots/first.png")


def test_a_reference_that_the_server_did_not_see_is_no_file():
    document = (
        f'[{{"$file": "sha256:{DIGEST}/a"}}, {{"\\u0024file": "sha256:{"b" * 64}/b"}}, {{"$file": "mine"}}]'
    )

    assert loads(document, lambda _, name: name) == [
        "a",
        {"$file": f"sha256:{'b' * 64}/b"},
        {"$file": "mine"},
    ]


def test_a_damaged_download_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match=r"model\.pkl is damaged"):
        File.stored(DIGEST, "model.pkl", lambda: [b"other"]).download(tmp_path)

    assert list(tmp_path.iterdir()) == []
