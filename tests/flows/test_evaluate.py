from pathlib import Path

import numpy as np
import pytest

from schemas.errors import InputError
from tests.command import refusal, result
from tests.photos import folder_of_people, portrait, save, scene
from workers.learning.metrics import best_threshold, cross_validated, true_rates
from workers.learning.pair_list import read_pairs


def test_the_best_threshold_lies_between_the_kinds():
    scores, same = np.array([0.1, 0.3, 0.3, 0.5, 0.9]), np.array([False, False, True, True, True])
    assert best_threshold(scores, same) in (pytest.approx(0.2), pytest.approx(0.4))


def test_a_fold_is_judged_at_the_other_folds_threshold():
    scores, same = np.array([0.1, 0.3, 0.5, 0.9]), np.array([False, True, False, True])
    right, threshold = cross_validated(scores, same, np.array([0, 0, 1, 1]))
    assert (right.tolist(), threshold) == ([True, False, False, True], pytest.approx(0.45))


def test_only_rates_that_the_data_can_measure_are_given():
    assert true_rates(np.array([0.5, 0.85, 0.95, -np.inf]), np.arange(10) / 10, [0.1, 0.01]) == {"0.1": 0.5}


def test_pairs_counts_a_missed_face_as_an_error_and_writes_a_report():
    folder_of_people(Path("photos"), people=10)
    save(scene((90, 90)), Path("photos/<b>wall.jpg"))
    lines = [f"p{n}/1.jpg p{n}/2.jpg 1" for n in range(1, 11)] + [f"p{n}/1.jpg p{n + 1}/1.jpg 0" for n in range(1, 10)]
    Path("pairs.txt").write_text("\n".join([*lines, "p1/1.jpg <b>wall.jpg 0"]))
    scores = result("evaluate", "pairs", "photos", "pairs.txt", "--model", "dlib", "--report", "report.html")
    assert (scores["accuracy"], scores["photos_missed"], scores["tar_at_far"]) == (0.95, 1, {"0.1": 1})
    assert scores["hard_cases"]["occlusion"]["right"] < scores["hard_cases"]["unspoiled"]["right"] == 1
    page = Path("report.html").read_text()
    assert "&lt;b&gt;wall.jpg" in page
    assert "<polyline" in page


def test_identify_ranks_among_distractors_and_can_drop_those_who_are_mates():
    folder_of_people(Path("photos"), people=12)
    for person in range(20, 25):
        save(portrait(person), Path(f"crowd/{person}.jpg"))
    save(portrait(1, 2), Path("crowd/copy of a probe.jpg"))
    command = "evaluate", "identify", "photos", "--model", "dlib", "--distractors"
    kept, dropped, many = result(*command, "crowd"), result(*command, "crowd", "--drop-mates"), result(*command, 5000)
    assert (kept["rank1"], kept["rank_k"]["5"], kept["distractors"]) == (round(11 / 12, 4), 1, 6)
    assert (dropped["rank1"], dropped["distractors_dropped"]) == (1, 1)
    assert dropped["tpir_at_fpir"]["0.1"] > 0.9
    assert kept["hard_cases"]["unspoiled"]["strangers_matched"] == round(1 / 12, 4)  # the probe that has a copy
    assert {case["strangers_matched"] for case in dropped["hard_cases"].values()} == {0}
    assert (many["synthetic_distractors"], many["probes"]) == (5000, 12)
    assert "two people" in refusal("evaluate", "identify", "crowd", "--model", "dlib")


@pytest.mark.parametrize(
    "text",
    [
        "1\t1\nA_B\t1\t2\nA_B\t1\tC\t1\n",
        "\ufeff1\r\nA_B 1 2\r\n\r\nA_B  1  C  1",
        "# mine\nA_B/A_B_0001.jpg, A_B/A_B_0002.jpg, 1\nA_B\\A_B_0001.jpg;C/C_0001.jpg;0\n",
    ],
)
def test_each_spelling_of_a_pair_list_reads_the_same(tmp_path, text):
    a, b, c = (
        save(scene((1, 1)), tmp_path / name) for name in ("A_B/A_B_0001.jpg", "A_B/A_B_0002.jpg", "C/C_0001.jpg")
    )
    Path("pairs.txt").write_bytes(text.encode())
    assert read_pairs(Path("pairs.txt"), tmp_path)[0] == [(a, b, True), (a, c, False)]


@pytest.mark.parametrize(
    ("text", "cause"), [("a b maybe", "Line 1"), ("a b 1", "does not exist"), ("10 300\n", "6000")]
)
def test_a_bad_pair_list_is_explained(tmp_path, text, cause):
    Path("pairs.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_pairs(Path("pairs.txt"), tmp_path)
