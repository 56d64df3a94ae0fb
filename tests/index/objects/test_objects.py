import random
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest

from flows.intake import sqs
from index.objects import bucket_listing
from index.objects.aws import aws_client
from index.objects.blobs import prune_cache
from index.objects.opening import open_gallery, open_objects
from schemas.errors import CredentialsError, GalleryError, MissingObjectError, StorageError, UsageError
from schemas.log import Blob
from schemas.settings import Settings
from tests import servers
from tests.galleries import create


def test_objects_round_trip_under_awkward_names(place, tmp_path):
    objects = open_objects(place)
    key = "a b/José 山田 +%20#.bin"
    objects.put(key, b"one")
    objects.put(key, b"other")
    objects.copy(key, "copy")
    (tmp_path / "file").write_bytes(b"file")
    objects.put_file("c/file", tmp_path / "file")
    objects.delete("copy-that-never-was")

    assert objects.get(key) == objects.get("copy") == b"other"
    assert {(entry.key, entry.size) for entry in objects.entries()} == {(key, 5), ("copy", 5), ("c/file", 4)}
    assert [entry.key for entry in objects.entries("c/")] == ["c/file"]
    objects.delete(key)
    with pytest.raises(MissingObjectError):
        objects.get(key)


def test_a_large_object_is_read_by_range(place):
    objects = open_objects(place)
    data = bytes(range(256)) * 5000
    objects.put("large", data)
    with objects.open("large", len(data)) as file:
        assert file.read_at(10, 1_200_003) == data[1_200_003:1_200_013]
        assert file.size() == len(data)


def test_create_never_overwrites(place):
    objects = open_objects(place)
    assert objects.create("key", b"first")
    assert not objects.create("key", b"second")
    assert objects.get("key") == b"first"
    assert [entry.key for entry in objects.entries()] == ["key"]


@pytest.mark.parametrize("place", ["folder", "seaweedfs"], indirect=True)  # moto checks and then writes
def test_a_race_to_create_has_one_winner(place):
    objects = open_objects(place)
    for key in map(str, range(5)):
        with ThreadPoolExecutor(8) as threads:
            won = list(threads.map(objects.create, [key] * 8, [bytes([racer]) for racer in range(8)]))
        assert sum(won) == 1
        assert objects.get(key) == bytes([won.index(True)])


def test_a_server_that_ignores_the_put_condition_is_refused(monkeypatch):
    written = []

    class Careless(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            written.append(self.path)
            self.do_GET(b"")

        def do_DELETE(self):
            self.do_GET(b"")

        def do_GET(self, body=b"<ListBucketResult/>"):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with servers.handled_by(Careless) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(GalleryError, match="ignores If-None-Match"):
            create("s3://bucket/gallery")
    assert written
    assert all("probe" in path for path in written)


def test_wrong_credentials_are_named(seaweedfs, new_bucket, monkeypatch):
    objects = open_objects(new_bucket(seaweedfs))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CredentialsError, match="AWS_ACCESS_KEY_ID"):
        objects.get("key")


def test_absent_credentials_are_named(moto, new_bucket, monkeypatch):
    objects = open_objects(new_bucket(moto))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(CredentialsError):
        objects.get("key")


def test_a_missing_bucket_is_not_taken_for_a_missing_object(moto, new_bucket):
    new_bucket(moto)
    with pytest.raises(StorageError, match="NoSuchBucket") as caught:
        open_objects("s3://no-such-bucket").get("key")
    assert not isinstance(caught.value, MissingObjectError)


@pytest.mark.parametrize("uri", ["gs://bucket/x", "https://example.invalid/x", "s3://"])
def test_other_schemes_are_not_taken_for_folders(uri):
    with pytest.raises(UsageError):
        open_objects(uri)


@pytest.mark.parametrize("place", ["moto", "seaweedfs"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_any_layout_is_listed_as_a_plain_paginator_lists_it(place, seed, monkeypatch):
    chance, objects, client = random.Random(seed), open_objects(place), aws_client("s3")
    names = [year + tail for year in ("2019", "2020", "é") for tail in ("", "-wedding", " b", "0", "~")]
    tops = ["only/"] if seed == 1 else [f"{name}/" for name in names] + [""]
    keys = {chance.choice(tops) + "/".join(chance.choices(names, k=chance.randint(1, 2))) + ".jpg" for _ in range(90)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(objects.put, keys, [b"x"] * len(keys)))
    monkeypatch.setattr(bucket_listing, "_MOST_FOLDERS", 4 if seed == 5 else 256)

    def small_pages(params, **_):
        if "Delimiter" not in params or seed == 4:
            params["MaxKeys"] = 2 + seed

    pages = client.get_paginator("list_objects_v2").paginate(Bucket=objects.name, Prefix=objects.prefix)
    assert sorted(item["Key"].removeprefix(objects.prefix) for page in pages for item in page["Contents"]) == sorted(
        keys
    )
    client.meta.events.register("provide-client-params.s3.ListObjectsV2", small_pages)
    try:
        assert sorted(entry.key for entry in objects.entries()) == sorted(keys)
    finally:
        client.meta.events.unregister("provide-client-params.s3.ListObjectsV2", small_pages)


@pytest.mark.slow
def test_folders_that_seaweedfs_lists_out_of_byte_order_are_all_there(seaweedfs, new_bucket):
    objects = open_objects(new_bucket(seaweedfs))
    folders = ["2017", "2018", "2019", "2019-wedding", "2020", "2021", "2022", "2022-trip", "2023", "2024"]
    keys = [f"2016/{n}.jpg" for n in range(1010)] + [f"{folder}/{n}.jpg" for folder in folders for n in range(5)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(objects.put, keys, [b"x"] * len(keys)))
    assert sorted(entry.key for entry in objects.entries()) == sorted(keys)


@pytest.mark.parametrize("breaks", [2, 99])
def test_a_body_that_breaks_off_is_fetched_again_a_few_times(monkeypatch, breaks):
    requests = []

    class Breaking(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "10")
            self.end_headers()
            self.wfile.write(b"0123456789"[: 4 if len(requests) <= breaks else 10])

    with servers.handled_by(Breaking) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        if breaks == 2:
            assert open_objects("s3://bucket").get("key") == b"0123456789"
        else:
            with pytest.raises(StorageError):
                open_objects("s3://bucket").get("key")
    assert len(requests) == min(5, breaks + 1)


def test_the_region_comes_from_aws_region_and_for_a_queue_from_its_url(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert aws_client("s3").meta.region_name == "eu-west-1"
    urls = [
        "https://sqs.ap-south-1.amazonaws.com/1/q",
        "https://us-west-2.queue.amazonaws.com/1/q",
        "http://127.0.0.1/q",
    ]
    assert [sqs._client(url).meta.region_name for url in urls] == ["ap-south-1", "us-west-2", "eu-west-1"]


def test_pruning_the_cache_spares_a_wanted_file_that_is_being_downloaded(tmp_path):
    wanted, unwanted = (Blob(name=letter, size=1, sha256=letter * 64) for letter in "ab")
    bucket = open_gallery(Settings.load(gallery="s3://never-called/gallery", cache=tmp_path))
    folder = bucket.cache_folder()
    folder.mkdir(parents=True)
    for blob in (wanted, unwanted):
        (folder / f"{blob.sha256}.draft.1a2B3c4D").touch()  # as boto3 names it

    prune_cache(bucket, [wanted])

    assert [path.name[0] for path in folder.iterdir()] == ["a"]
