"""A data set through a local Ray with two workers."""

import math
import os

import pytest
import ray
from hotset.ray import Generator, Scorer, run

TEXTS = [f"Row {row} says" + " more" * (row * 7 % 40) for row in range(60)]
TEXTS[11], TEXTS[40] = " a" * 3000, None


@pytest.fixture(scope="module")
def dataset():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(address="local", num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
    rows = [{"row": row, "text": text} for row, text in enumerate(TEXTS)]
    yield ray.data.from_items(rows, override_num_blocks=6)
    ray.shutdown()


def mapped(dataset, stage, **arguments):
    rows = run(dataset, stage, workers=2, batch_size=5, model="pythia-14m", **arguments).take_all()
    assert [row["row"] for row in rows] == list(range(60))
    assert [row["row"] for row in rows if row["error"]] == [11, 40]
    assert "context of 2048" in rows[11]["error"]
    return rows


def test_scores_are_those_of_one_process(dataset, model):
    for row in mapped(dataset, Scorer):
        if row["error"]:
            assert row["perplexity"] is None or math.isnan(row["perplexity"])
        else:
            assert row["perplexity"] == model.score(row["text"]).perplexity


def test_completions_are_those_of_one_process(dataset, model):
    for row in mapped(dataset, Generator, max_tokens=6):
        assert row["completion"] == ("" if row["error"] else model.generate(row["text"], 6))
