"""What the commands print for a person."""

import socket

import pytest

from flows.cli.sentences import ingest_lines
from schemas.options import Failure, Rejection
from schemas.summaries import IngestSummary
from tests.command import refusal, result, run
from tests.photos import folder_of_people
from tests.servers import free_port


def test_ingest_and_status_say_what_happened_and_what_to_do_next(no_ray, tmp_path):
    photos = folder_of_people(tmp_path / "photos", 2, 2)
    first, last = run("ingest", photos, "--model", "dlib", "--labels", "folders").out.splitlines()
    assert first.startswith("Added 4 faces from 4 new or changed photos, in ")
    assert last.startswith("Next: `facedex search PHOTO`")
    assert run("ingest", photos).out == "Found no new or changed photo among 4.\n"

    (photos / "p1/empty.jpg").touch()
    failed = "  Photos that could not be read: 1 (1 empty)"
    assert run("ingest", photos).out.splitlines()[1:3] == ["  Photos unchanged: 4", failed]
    lines = run("status").out.splitlines()
    assert lines[0].endswith("holds 4 faces from 5 photos, with 2 names.")
    assert f"{result('status')['threshold']:.3f}" in lines[1]
    assert lines[-1] == failed
    result("erase", "--identity", "p2", "--yes")
    assert run("status").out.splitlines()[-1].startswith("Next: `facedex cleanup`")


def test_every_reason_is_put_in_words():
    summary = IngestSummary(failures=dict.fromkeys(Failure, 1), rejections=dict.fromkeys(Rejection, 1))
    text = "\n".join(ingest_lines(summary))
    assert "_" not in text
    assert text.count(" 1 ") + text.count("(1 ") == len(Failure) + len(Rejection)


@pytest.mark.parametrize("command", [[], ["ingest"], ["evaluate"], ["evaluate", "pairs"]])
def test_help_gives_switches_no_type(command):
    text = run(*command, "--help").out
    assert "Show this message" in text
    assert "bool" not in text


@pytest.mark.parametrize("variable", ["FACEDEX_PREFECT_PORT", "FACEDEX_RAY_PORT"])
def test_up_names_the_setting_of_a_taken_port(no_ray, tmp_path, monkeypatch, variable):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv(variable, str(taken.getsockname()[1]))
        assert variable in refusal(
            "up", folder_of_people(tmp_path / "photos", 1, 1), "--model", "dlib", "--port", free_port()
        )
