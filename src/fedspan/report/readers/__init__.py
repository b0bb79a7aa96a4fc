"""The gate for readers, which every report and export of a study passes.

A study stores exact results. Before a page is drawn, each result tells the `Gate` which counts
its figures show or rest on (`gate.py`). Each count is of a set of people (`people.py`), so the
gate finds the sums that tie all the plan's counts together (`sums.py`). It hides the small ones,
and enough others that none can be worked out (`suppression.py`). The pages are then drawn from
copies of the results that lack what is hidden (`study.py`).
"""
