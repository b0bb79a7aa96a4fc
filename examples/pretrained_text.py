"""A pretrained sentence encoder, tuned by LoRA, with a private classifier at each site.

    pip install transformers peft
    python examples/pretrained_text.py sentiment_sentences.csv

The file has the columns text, label and source (Kotzias et al. 2015). Only the adapters leave
a site, and the run holds none of the pretrained weights.
"""

import sys
from functools import partial

import pandas as pd
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedspan
from fedspan.neural import FedPer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def network(**config):
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2, **config)
    lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    return get_peft_model(model, lora)


def tokenizer():
    tokenize = AutoTokenizer.from_pretrained(NAME)
    return partial(tokenize, padding=True, truncation=True, max_length=64, return_tensors="pt")


def estimator(**settings):
    defaults = {
        "module": f"{__name__}:network",
        "method": FedPer(head="*.classifier"),
        "collate": f"{__name__}:tokenizer",
        "rounds": 3,
        "batch_size": 16,
        "optimizer": "adamw",
        "lr": 2e-3,
        "clip_norm": 1.0,
        "schedule": "linear",
        "holdout": 0.2,
    }
    return fedspan.NeuralClassifier(**defaults | settings)


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    model = estimator(progress=True).fit(table["text"], table["label"], table["source"])
    print(model.site_scores_)
    model.save("minilm-run", overwrite=True)
