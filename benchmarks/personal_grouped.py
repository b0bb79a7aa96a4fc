"""The default personalised model on real grouped tables, against models that see all rows.

Usage: python -m benchmarks.personal_grouped
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

import fedspan
from benchmarks.grouped_tables import TABLES
from benchmarks.measure import print_table


def boosting_error(table, train, test):
    """scikit-learn's boosting, stopped early. Sites and categories are coded by their outcomes."""
    X, new = (X.assign(site=sites) for X, _, sites in (train, test))
    labels = X.select_dtypes(exclude=["number", "bool"]).columns
    # The rows are already shuffled, so plain folds will do.
    encoder = TargetEncoder(target_type="binary" if table.binary else "continuous", cv=KFold(5))
    X[labels] = encoder.fit_transform(X[labels], train[1])
    new[labels] = encoder.transform(new[labels])
    kind = HistGradientBoostingClassifier if table.binary else HistGradientBoostingRegressor
    model = kind(learning_rate=0.05, max_iter=1000, early_stopping=True, random_state=0)
    model.fit(X, train[1])
    if table.binary:
        return log_loss(test[1], model.predict_proba(new))
    return root_mean_squared_error(test[1], model.predict(new))


def measure(table, train, test):
    """The test error, the exchanges, and which test rows lie within their 90% intervals."""
    X, y, sites = test
    kind = fedspan.PersonalizedClassifier if table.binary else fedspan.PersonalizedRegressor
    model = kind().fit(*train)
    if table.binary:
        return log_loss(y, model.predict_proba(X, sites)), model.n_exchanges_, None
    lower, upper = model.predict_interval(X, sites).T
    error = root_mean_squared_error(y, model.predict(X, sites))
    return error, model.n_exchanges_, (lower <= y) & (y <= upper)


def rows():
    ratios, exchanges = [], []
    for table in TABLES:
        train, test = table.split()
        error, count, covered = measure(table, train, test)
        coverage = ["", ""]
        if covered is not None:
            sizes = pd.Series(test[2]).map(pd.Series(train[2]).value_counts()).fillna(0)
            smallest = (sizes <= sizes.quantile(0.2)).to_numpy()
            coverage = [f"{covered.mean():.1%}", f"{covered[smallest].mean():.1%}"]
        ratios.append([error / table.best, error / boosting_error(table, train, test)])
        exchanges.append(count)
        yield table.name, f"{error:#.5g}", *(f"{r:.3f}" for r in ratios[-1]), count, *coverage
    means = (f"{mean:.3f}" for mean in np.exp(np.log(ratios).mean(axis=0)))
    yield "Geometric mean, or median", "", *means, f"{np.median(exchanges):g}", "", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore", fedspan.FedspanWarning)
    columns = [
        "Table",
        "Error",
        "Over best",
        "Over boosting",
        "Exchanges",
        "Covered",
        "Smallest sites",
    ]
    print_table(columns, rows())
