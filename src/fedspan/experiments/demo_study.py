"""The demo's study: a made-up cohort at three hospitals, and a plan for it."""

import numpy as np
import pandas as pd

from fedspan.core import seeding

PATIENTS = {"north": 520, "east": 380, "south": 300}
#: The treatment's true effect, which the adjusted model should find.
HAZARD_RATIO = 0.6

PLAN = """\
sites = ["north", "east", "south"]
folder = "exchange"     # real sites' messages go through this folder
per_site = ["effects"]  # beside the totals, each site's own estimate of the effect leaves

[codebook]
fields = [
    {name = "age", type = "number", title = "Age", unit = "years"},
    {name = "cholesterol", type = "number", title = "Cholesterol", unit = "mg/dL"},
]
sites.south.cholesterol = {unit = "mmol/L", factor = 38.67}

[[analysis]]
name = "patients"
model = "FederatedSummary"
data = {target = "treated", features = ["age", "sex", "smoker", "cholesterol", "died"]}

[[analysis]]
name = "unadjusted"
model = "FederatedCox"
settings = {formula = "Surv(days, died) ~ treated"}

[[analysis]]
name = "adjusted"
model = "FederatedCox"
settings.formula = "Surv(days, died) ~ treated + age + sex + smoker + cholesterol"
settings.by_site = "treated"
"""


def hospital_tables(seed: int) -> dict[str, pd.DataFrame]:
    """Older patients are treated more often, which hides the benefit. South writes mmol/L."""
    generator, tables = seeding.generator(seed, "demo study"), {}
    for number, (site, size) in enumerate(PATIENTS.items()):
        age, cholesterol = generator.normal(size=(2, size))
        male, smoker = generator.uniform(size=(2, size)) < [[0.55], [0.25]]
        treated = generator.logistic(size=size) < 0.9 * age + 0.3 * cholesterol
        risk = 0.6 * age + 0.2 * cholesterol + 0.25 * male + 0.5 * smoker + 0.2 * number
        death = generator.exponential(3000 * np.exp(-risk) / HAZARD_RATIO**treated)
        follow_up = generator.uniform(730, 1825, size)
        measured = 215 + 35 * cholesterol
        tables[site] = pd.DataFrame(
            {
                "patient_id": 1000 * (number + 1) + np.arange(size),
                "age": np.round(64 + 9 * age).astype(int),
                "sex": np.where(male, "male", "female"),
                "smoker": np.where(smoker, "yes", "no"),
                "cholesterol": (measured / 38.67).round(2) if site == "south" else measured.round(),
                "treated": np.where(treated, "yes", "no"),
                "days": np.ceil(np.minimum(death, follow_up)).astype(int),
                "died": np.where(death < follow_up, "yes", "no"),
            }
        )
    return tables
