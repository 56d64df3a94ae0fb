import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from flows import train
from schemas.learning import Scores
from schemas.options import Architecture, Quality
from tests.command import hits, refusal, result, run
from tests.photos import encoded, folder_of_people, portrait, save
from workers.learning.architectures import network_for
from workers.learning.dataset import split
from workers.vision.conversion import export_onnx
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline
from workers.vision.torch_graph import TorchGraph


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photos = folder_of_people(tmp_path_factory.mktemp("people"), 10, 3)
    save(portrait(1, 4), photos / "p1/4.jpg")
    save(portrait(35), photos / "p1/someone else.jpg")
    (photos / "p2/empty.jpg").touch()
    return photos


def test_nobody_is_on_both_sides_of_the_split():
    people = np.repeat(np.arange(30), np.arange(30) % 3 + 1)
    taught, unseen = split(people, np.ones(len(people), bool), 0.25, 0)
    assert (len(set(people[taught])), len(set(people[unseen])), len(taught) + len(unseen)) == (15, 15, len(people))
    assert not set(people[taught]) & set(people[unseen])


def test_a_head_makes_a_pack_that_a_gallery_can_use(photos, no_ray):
    summary = result("train", photos, "--out", "pack", "--model", "dlib", "--hard-epochs", 1, "--force")
    assert (summary["labels_dropped"], summary["photos_unusable"]) == ([str(photos / "p1/someone else.jpg")], 1)
    assert (summary["people_trained"], summary["people_validated"], len(summary["losses"])) == (6, 4, 21)
    assert [path.name for path in Path().iterdir()] == ["pack"]
    result("ingest", photos / "p3", "--model", "pack")
    assert hits(photos / "p3/1.jpg")[0]["score"] > 0.999

    def matches(a, b):
        return result(
            "compare", save(portrait(*a), Path("a.png").absolute()), save(portrait(*b), Path("b.png").absolute())
        )["match"]

    # The head moves every score, so the untrained pack's threshold would match nobody.
    assert sum(matches((person, 1), (person, 2)) for person in range(21, 27)) >= 4
    assert not any(matches((person, 1), (person + 1, 2)) for person in range(21, 27))
    assert "not empty" in refusal("train", photos, "--out", "pack")


def test_a_result_that_is_no_better_is_not_written(photos, monkeypatch):
    scores = iter([Scores(accuracy=0.9, tar=0.5, rank1=0.9), Scores(accuracy=0.95, tar=0.9, rank1=0.89)])
    monkeypatch.setattr(train, "scores_of", lambda *_: next(scores))
    outcome = run("train", photos, "--out", "pack", "--model", "dlib", "--loss", "joint-bayes", "--json")
    assert (outcome.status, json.loads(outcome.out)["better"], list(Path().iterdir())) == (1, False, [])
    assert "--force" in outcome.errors


def test_pairs_are_scored_by_the_likelihood_ratio_of_a_joint_bayesian_pack(photos):
    result("train", photos, "--out", "pack", "--model", "dlib", "--loss", "joint-bayes", "--force")
    Path("pairs.txt").write_text(
        "".join(f"p{n}/1.jpg p{n}/2.jpg 1\np{n}/1.jpg p{n + 1}/2.jpg 0\n" for n in range(1, 4))
    )
    scores = result("evaluate", "pairs", photos, "pairs.txt", "--model", "pack")
    assert scores["accuracy"] == 1
    assert abs(scores["threshold"]) > 1  # so it is no cosine


def test_deepid_is_reduced_by_pca(photos, cache):
    result("train", photos, "--out", "pack", "--model", "dlib", "--arch", "deepid", "--epochs", 2, "--force")
    (faces,) = Pipeline(find_pack("pack"), cache).process([encoded(portrait(1))], Quality.STANDARD)
    assert faces.vectors.shape == (1, 150)


@pytest.mark.parametrize("model", ["mobilefacenet", "peers/mobilefacenet_sface_layout.onnx"])
def test_tuning_all_of_a_network_moves_it_a_little(photos, cache, test_data, model):
    model = str(test_data / "models" / model)
    result(
        "train",
        photos,
        "--out",
        "pack",
        "--model",
        model,
        "--tune",
        "all",
        "--epochs",
        1,
        "--loss",
        "triplet",
        "--margin",
        2,
        "--force",
    )
    crop = [np.asarray(portrait(20).resize((112, 112)))] * 2
    before, after = (Pipeline(find_pack(each), cache).embedder.embed(crop)[1] for each in (model, "pack"))
    assert 0.8 < before @ after < 0.99999


@pytest.mark.parametrize("model", ["mobilefacenet", "peers/mobilefacenet_sface_layout.onnx"])
@pytest.mark.parametrize("better", ["head", "top"])
def test_with_enough_faces_the_better_of_a_head_and_the_last_stage_is_kept(
    photos, test_data, cache, monkeypatch, model, better
):
    scores = iter([0.5, *((0.9, 0.8) if better == "head" else (0.8, 0.9))])
    monkeypatch.setattr(train, "scores_of", lambda *_: Scores(accuracy=0.9, tar=0.9, rank1=next(scores)))
    monkeypatch.setattr("workers.learning.fine_tuning._LEAST_FOR_TOP", 1)
    tuned = []
    monkeypatch.setattr(
        "workers.learning.fine_tuning.export_onnx", lambda *given: tuned.append(given[0]) or export_onnx(*given)
    )
    model = str(test_data / "models" / model)
    summary = result("train", photos, "--out", "pack", "--model", model, "--loss", "triplet", "--margin", 2)
    assert (summary["tuned"], summary["after"]["rank1"]) == (better, 0.9)
    if better == "top":
        base = TorchGraph(find_pack(model).embedder.fetch(cache))
        moved = [not torch.equal(*pair) for pair in zip(base.parameters(), tuned[0].parameters(), strict=True)]
        assert (any(moved[: len(moved) // 2]), any(moved)) == (False, True)
        result("ingest", photos / "p3", "--model", "pack")
        assert all(hit["score"] > 0.5 for hit in hits(photos / "p3/1.jpg"))


def test_a_way_that_loses_rank_1_does_not_push_out_one_that_keeps_it(photos, test_data, monkeypatch):
    before, head, top = (
        Scores(accuracy=0.9, tar=tar, rank1=rank1) for tar, rank1 in ((0.5, 0.8), (0.9, 0.7), (0.6, 0.8))
    )
    monkeypatch.setattr(train, "scores_of", mock.Mock(side_effect=[before, head, top]))
    monkeypatch.setattr("workers.learning.fine_tuning._LEAST_FOR_TOP", 1)
    summary = result("train", photos, "--out", "pack", "--model", test_data / "models/mobilefacenet")
    assert (summary["better"], summary["tuned"]) == (True, "top")


@pytest.mark.parametrize(("arch", "channels"), [("iresnet18", 256), ("mobilefacenet", 128)])
def test_a_network_is_cut_where_its_last_stage_begins(arch, channels):
    export_onnx(network_for(Architecture(arch)), 112, Path("network.onnx"))
    graph, images = TorchGraph(Path("network.onnx")), torch.randn(2, 3, 112, 112)
    last = graph.last_stage(112)
    (features,) = graph.part(images, range(last.start))
    assert features.shape == (2, channels, 14, 14)
    assert torch.equal(graph.part(features, last)[0], graph(images)[0])
    assert 0 < len(last) < last.start


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tune", "all"], "ArcFace layout"),
        (["--loss", "joint-bayes", "--arch", "deepid"], "head"),
        (["--epochs", 0], "--epochs"),
    ],
)
def test_what_cannot_be_trained_is_refused(photos, flags, cause):
    assert cause in refusal("train", photos, "--out", "pack", "--model", "dlib", *flags, status=2)


def test_too_few_people_are_refused(photos):
    assert "a folder for each person" in refusal("train", photos / "p1", "--out", "pack", "--model", "dlib")
    assert list(Path().iterdir()) == []
