"""The copies of an object store's folders that a host's workers share."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from espalier.errors import Damaged
from espalier.versions.fetched import KEPT, fetched


@pytest.fixture
def use(tmp_path):
    def download(folder):
        use.downloads += 1
        (folder / "file").write_text(str(use.downloads))

    def use(key):
        return fetched(tmp_path, key, download)

    use.downloads = 0
    return use


def read(copy):
    with copy as folder:
        return (folder / "file").read_text()


def test_a_copy_is_fetched_once_and_again_after_damage(use):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [use("versions/a") for _ in range(8)])) == ["1"] * 8
    with pytest.raises(Damaged), use("versions/a"):
        raise Damaged
    assert read(use("versions/a")) == "2"


def test_old_copies_go_but_not_while_one_is_in_use(use, tmp_path):
    read(use("models/m"))
    with use("versions/first") as first:
        for number in range(KEPT + 2):
            read(use(f"versions/{number}"))
        assert (first / "file").exists()
    assert len(list(tmp_path.glob("versions/*"))) == KEPT and read(use("models/m")) == "1"
