"""Accuracy and calibration of decisions, with and without `debias`, on two public sets that people labelled.

    git clone https://github.com/clinc/oos-eval DATA/oos-eval
    git clone https://github.com/cjhutto/vaderSentiment DATA/vaderSentiment
    python -m benchmarks.decisions DATA --model ibm-granite/granite-4.0-350m

CLINC150 (Larson et al., 2019; CC BY 3.0) has requests to an assistant, each written for one domain. VADER's
ground truth (Hutto and Gilbert, 2014; MIT licence) has sentences of product reviews (Hu and Liu, 2004), each
with its mean rating from -4 to 4.

Without `debias`, a question is asked in every rotation of its options. Those are the prompts of `debias`
too, so the cache answers them.
"""

import json
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import typer

from tests.support.server import serve

TOPICS = {"Banking": "banking", "Cars": "auto_and_commute", "Food": "kitchen_and_dining", "Travel": "travel"}
RATINGS = {"Negative": (-4, -1), "Neutral": (-0.25, 0.25), "Positive": (1, 4)}
BINS = 5


def requests_by_topic(data):
    folder = data / "oos-eval" / "data"
    intents = json.loads((folder / "domains.json").read_text())
    rows = json.loads((folder / "data_full.json").read_text())["test"]
    return {topic: [text for text, each in rows if each in intents[name]] for topic, name in TOPICS.items()}


def reviews_by_sentiment(data):
    with tarfile.open(
        data / "vaderSentiment" / "additional_resources" / "hutto_ICWSM_2014.tar.gz"
    ) as archive:
        table = archive.extractfile("hutto_ICWSM_2014/amazonReviewSnippets_GroundTruth.txt").read().decode()
    rows = [line.split("\t", 2) for line in table.splitlines()]
    return {
        level: [text.strip() for _, rating, text in rows if low <= float(rating) <= high]
        for level, (low, high) in RATINGS.items()
    }


def rotations(values):
    return [values[at:] + values[:at] for at in range(len(values))]


def tasks(data):
    """For each type of question: its texts by their right label, and the question in each rotation."""
    requests, reviews = requests_by_topic(data), reviews_by_sentiment(data)
    choice = {"type": "choice", "instructions": "What is this request about?"}
    score = {"type": "score", "instructions": "What is the sentiment of this review?"}
    predicate = {"type": "predicate", "instructions": "Is this review positive?"}
    return {
        "choice": (requests, [choice | {"choices": o} for o in rotations([{"value": t} for t in TOPICS])]),
        "score": (reviews, [score | {"levels": o} for o in rotations([{"label": r} for r in RATINGS])]),
        "predicate": ({"Yes": reviews["Positive"], "No": reviews["Negative"]}, [predicate]),
    }


def probabilities(server, text, questions, labels, debias):
    """[question, label]"""
    status, reply = server.call("/v1/decisions", {"input": text, "questions": questions, "debias": debias})
    assert status == 200, reply
    rows = []
    for answer in reply["answers"]:
        if answer["type"] == "predicate":
            rows.append([answer["probability"], 1 - answer["probability"]])
        else:
            shares = {
                each.get("label", each["value"]): each["probability"] for each in answer["probabilities"]
            }
            rows.append([shares[label] for label in labels])
    return rows


def calibration_error(confidence, right):
    """The mean gap between confidence and accuracy, over bins of equal size."""
    bins = np.array_split(np.argsort(confidence), BINS)
    return sum(abs(confidence[some].sum() - right[some].sum()) for some in bins) / len(right)


def measures(found, truth):
    """Of probabilities [text, order, label]: hits and Brier scores [text, order], and each order's error."""
    right = found.argmax(-1) == truth[:, None]
    brier = ((found - np.eye(found.shape[-1])[truth][:, None]) ** 2).sum(-1)
    errors = [calibration_error(*pair) for pair in zip(found.max(-1).T, right.T, strict=True)]
    return right.astype(float), brier, np.array(errors)


def change(before, after):
    gains = after.mean(1) - before.mean(1)
    return f"{gains.mean():+.2f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.2f}"


def report(name, plain, debiased, truth):
    print(f"{name}: {len(truth)} texts")
    if plain.shape[1] > 1:  # a plain predicate has one order
        print(f"  the order changes the plain answer for {(np.ptp(plain.argmax(-1), axis=1) > 0).mean():.0%}")
    before, after = measures(plain, truth), measures(debiased, truth)
    for title, found, (right, brier, errors) in ("plain", plain, before), ("debias", debiased, after):
        print(
            f"  {title:6}  accuracy {right.mean():.2f} (by order {right.mean(0).round(2)})"
            f"  confidence {found.max(-1).mean():.2f}  ECE {errors.mean():.2f}  Brier {brier.mean():.2f}"
        )
    print(
        f"  change  accuracy {change(before[0], after[0])}  Brier {change(before[1], after[1])}", flush=True
    )


def measure(server, name, by_label, questions, count):
    labels, draw = list(by_label), random.Random(0)
    texts = [text for label in labels for text in draw.sample(by_label[label], count // len(labels))]

    def both(text):
        debiased = probabilities(server, text, questions[:1], labels, True)
        return probabilities(server, text, questions, labels, False), debiased

    with ThreadPoolExecutor(4) as pool:
        plain, debiased = map(np.array, zip(*pool.map(both, texts), strict=True))
    report(name, plain, debiased, np.arange(len(labels)).repeat(count // len(labels)))


def main(
    data: Path,
    model: str = "ibm-granite/granite-4.0-350m",
    texts: int = 120,
    dtype: str = "int16",
    threads: int = 1,
):
    asked = tasks(data)
    with serve({"model": model, "replicas": [{"dtype": dtype, "threads": threads}]}) as server:
        for name, (by_label, questions) in asked.items():
            measure(server, name, by_label, questions, texts)


if __name__ == "__main__":
    typer.run(main)
