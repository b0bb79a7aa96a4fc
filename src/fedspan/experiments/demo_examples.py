"""Made-up tables for the manual's examples, which the demo writes beside its own."""

import numpy as np
import pandas as pd

from fedspan.core import seeding

HOSPITALS = ("north", "east", "south", "west")


def trial_table(seed: int) -> pd.DataFrame:
    """A trial of 900 patients at four hospitals. Death competes with relapse."""
    generator, size = seeding.generator(seed, "demo trial"), 900
    hospital = np.sort(generator.choice(4, size, p=[0.35, 0.25, 0.2, 0.2]))
    age, marker = generator.normal(size=(2, size))
    drug, male = generator.uniform(size=(2, size)) < 0.5
    risk = 0.3 * age + 0.4 * marker - 0.5 * drug + 0.1 * hospital
    times = {
        "censored": generator.uniform(730, 1460, size),
        "relapse": generator.exponential(2000 * np.exp(-risk)),
        "death": generator.exponential(6000 * np.exp(-0.5 * age)),
    }
    first = pd.DataFrame(times)
    pain = np.digitize(0.5 * age - 0.7 * drug + generator.logistic(size=size), [-0.5, 1])
    return pd.DataFrame(
        {
            "hospital": np.take(HOSPITALS, hospital),
            "arm": np.where(drug, "drug", "control"),
            "age": np.round(60 + 9 * age).astype(int),
            "sex": np.where(male, "male", "female"),
            "marker": np.where(generator.uniform(size=size) < 0.2, np.nan, (5 + marker).round(2)),
            "pain": np.take(["none", "mild", "severe"], pain),
            "relapsed": np.where(first.idxmin(axis=1) == "relapse", "yes", "no"),
            "days": np.ceil(first.min(axis=1)).astype(int),
            "status": first.idxmin(axis=1),
        }
    )


def visit_table(seed: int) -> pd.DataFrame:
    """A score at four visits of 240 patients, which the drug lowers over time."""
    generator = seeding.generator(seed, "demo visits")
    patient, visit = np.divmod(np.arange(960), 4)
    drug = (generator.uniform(size=240) < 0.5)[patient]
    level = generator.normal(50, 6, 240)[patient] + 3 * (patient // 60)
    return pd.DataFrame(
        {
            "hospital": np.take(HOSPITALS, patient // 60),
            "patient": patient + 1,
            "arm": np.where(drug, "drug", "control"),
            "visit": visit,
            "score": generator.normal(level - visit - 1.5 * drug * visit, 4).round(1),
        }
    )


def rating_table(seed: int) -> pd.DataFrame:
    """300 users in four regions, who each rate about 12 of 40 items by two hidden tastes."""
    generator = seeding.generator(seed, "demo ratings")
    liking = 3 + 0.5 * generator.normal(size=(300, 2)) @ generator.normal(size=(2, 40))
    user, item = np.nonzero(generator.uniform(size=liking.shape) < 0.3)
    rating = generator.normal(liking[user, item], 0.3).round(1)
    return pd.DataFrame(
        {"region": np.take(HOSPITALS, user % 4), "user": user, "item": item, "rating": rating}
    )
