import os
from collections import Counter

import pytest

from index.objects.opening import open_objects
from index.sources.labels import Labels
from index.sources.source import Source
from schemas.errors import InputError


def test_only_what_may_be_a_photo_is_listed(place):
    photos = ["a.jpg", "B.JPEG", "deep/er/c.HEIC", "no-extension", "José 山田 +%#.png", "2024.05.01"]
    others = [".hidden.jpg", "x/._a.jpg", "@eaDir/a.jpg", "a.xmp", "Thumbs.db", "clip.MOV", "a.CR2", "a.pdf", "g/log/1"]
    objects = open_objects(place)
    for key in photos + others:
        objects.put(key, key.encode())
    source, skipped = Source(place, f"{place}/g"), Counter()
    assert sorted(entry.key for entry in source.photos(skipped)) == sorted(photos)
    assert skipped == {"hidden": 3, "sidecar": 2, "video": 1, "camera_raw": 1, "other_file": 1, "gallery": 1}
    assert source.read(source.prefix + photos[4]) == photos[4].encode()


def test_links_are_followed_but_not_in_circles(tmp_path, gallery):
    for folder in ("photos", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a.jpg").touch()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    os.mkfifo(tmp_path / "photos/pipe.jpg")
    assert [entry.key for entry in Source(str(tmp_path / "photos"), gallery).photos(Counter())] == ["linked/a.jpg"]


def test_a_missing_source_is_an_error(place, gallery):
    with pytest.raises(InputError):
        Source(place, gallery).check()


def test_folder_labels_come_from_the_top_folder():
    labels = Labels("folders", "/photos/")
    assert [labels.of(key) for key in ("ana/1.jpg", "Jose\u0301/2020/1.jpg", "loose.jpg")] == ["ana", "Jos\u00e9", None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        'photo,identity\nana/1.jpg,"Lima, Ana"\nb é.jpg,007\n',
        "Photo;IDENTITY\r\nana/1.jpg;Lima, Ana\r\n;\r\n\r\nb é.jpg;007\r\n",
        "Staff list, May\n\nnote\tidentity\tphoto\nx\tLima,\u00a0Ana\0 \t./ana/1.jpg\n\t007\tb e\u0301.jpg\n",
        'sep=,\nphoto , identity\n{root}/photos/ana/1.jpg, "Lima, Ana"\nphotos/b é.jpg,007\nc.jpg,\n',
        'photo,identity\nana\\1.jpg,"Lima, Ana"\nphoto,identity\nb é.jpg,007\nb é.jpg,007',
    ],
)
def test_a_labels_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "photos/ana").mkdir(parents=True)
    keys = ["ana/1.jpg", "b é.jpg", "c.jpg"]
    for key in keys:
        (tmp_path / "photos" / key).touch()
    (tmp_path / "labels.csv").write_bytes(text.format(root=tmp_path).encode(encoding))
    labels = Labels(str(tmp_path / "labels.csv"), f"{tmp_path}/photos/")
    assert [labels.of(key) for key in keys] == ["Lima, Ana", "007", None]
    assert labels.unmatched() == []


def test_a_row_that_matches_no_photo_is_reported(tmp_path):
    (tmp_path / "labels.csv").write_text("photo,identity\na.jpg,ana\ns3://b/p/typo.jpg,bo\n")
    labels = Labels(str(tmp_path / "labels.csv"), "s3://b/p/")
    assert labels.of("a.jpg") == "ana"
    assert labels.unmatched() == ["line 3: s3://b/p/typo.jpg"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"file,name\na.jpg,ana\n", "header row"),
        (b"photo,identity\na.jpg,ana\na.jpg,bo\n", "line 2 and as 'bo' on line 3"),
        (b"photo,identity\na.jpg,Lima, Ana\n", "line 2 .* more cells"),
        (b'photo,identity\na.jpg,"ana\nb.jpg,bo\n', "line 3"),
        ("photo,identity\na.jpg,José\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_ambiguous_labels_file_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "labels.csv").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        Labels(str(tmp_path / "labels.csv"), f"{tmp_path}/")
