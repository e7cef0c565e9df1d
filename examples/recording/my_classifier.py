"""A member from Hugging Face. It needs torch and transformers."""

from collections.abc import Mapping

from transformers import pipeline

import votesack

# Loaded on import, so that it does not count as the first call's time.
PIPELINE = pipeline(
    "text-classification", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english", top_k=None
)


def distilbert(row: Mapping[str, str]) -> votesack.Answer:
    (scores,) = PIPELINE([row["prompt"]], truncation=True)
    return votesack.Answer(probabilities={entry["label"]: entry["score"] for entry in scores})
