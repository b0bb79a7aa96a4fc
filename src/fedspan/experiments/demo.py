"""The demo's tables."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from fedspan.core import seeding
from fedspan.core.storage import write_atomically
from fedspan.data.tables import write_table
from fedspan.experiments.demo_examples import rating_table, trial_table, visit_table
from fedspan.experiments.demo_study import PLAN, hospital_tables

SITES, CLINICS = 30, 60


def write_files(folder: Path, seed: int) -> None:
    """Write every file that the demo and the manual's examples read."""
    (folder / "study").mkdir(exist_ok=True)
    tables = {
        "clinics": clinic_table(seed),
        "digits": digit_table(seed),
        "trial": trial_table(seed),
        "visits": visit_table(seed),
        "ratings": rating_table(seed),
        **{f"study/{site}": table for site, table in hospital_tables(seed).items()},
    }
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    # One that is already there may have been edited.
    if not (plan := folder / "study/plan.toml").exists():
        write_atomically(plan, PLAN.encode())


def clinic_table(seed: int) -> pd.DataFrame:
    """Made-up patients, and how far a drug lowered their blood pressure.

    Everywhere the dose's effect levels off, and is stronger with weak kidneys. Clinics differ in
    one hidden way, how well patients keep to treatment, which moves several slopes together.
    """
    generator = seeding.generator(seed, "demo")
    sizes = np.clip(generator.lognormal(3.7, 0.9, CLINICS), 6, 400).astype(int)
    clinic = np.repeat(np.arange(CLINICS), sizes)
    adherence, level = generator.normal(size=(2, CLINICS))[:, clinic]
    age, bmi, kidney, before, noise = generator.normal(size=(5, len(clinic)))
    dose, smoker = generator.uniform(0, 1, len(clinic)), generator.uniform(size=len(clinic)) < 0.25
    effect = 16 * (1 - np.exp(-5 * dose)) + 8 * dose * (kidney < -0.5) - 3 * smoker
    fall = effect + 2 * before - 3 * np.maximum(bmi, 0) + 3 * np.exp(-(age**2)) + 4 * noise
    fall += adherence * (8 * dose + 2 * before - 1.5 * age) + 1.5 * level
    columns = {
        "age": 60 + 10 * age,
        "bmi": 28 + 4 * bmi,
        "kidney_gfr": 75 + 15 * kidney,
        "pressure_before": 160 + 12 * before,
        "dose_mg": 100 * dose,
        "pressure_fall": fall,
    }
    labels = {"smoker": np.where(smoker, "yes", "no"), "site": [f"clinic {n + 1}" for n in clinic]}
    return pd.DataFrame(columns).round(1).assign(**labels)


def digit_table(seed: int) -> pd.DataFrame:
    """scikit-learn's 1,797 digits (Alpaydin and Kaynak 1998), 8 × 8 pixels each.

    The target says whether the digit is odd. Sites differ in size and each mostly sees a few of
    the ten digits, so one linear rule suits none of them. Only that deal is made up.
    """
    digits = load_digits(as_frame=True)
    generator = seeding.generator(seed, "demo")
    shares = generator.dirichlet(np.full(10, 0.3), SITES) * generator.lognormal(0, 0.6, (SITES, 1))
    shares /= shares.sum(axis=0)
    sites = [generator.choice(SITES, p=shares[:, digit]) for digit in digits.target]
    return digits.data.assign(
        parity=np.where(digits.target % 2, "odd", "even"), site=[f"site {n + 1:02}" for n in sites]
    )
