"""Effects as papers report them, for any regression.

contrasts.py     combinations of coefficients, and a spline's curve; they need no exchange
arms.py          a treatment's arms, in the plan and in the sites' rows
standardised.py  the risk or mean under each arm, and the table that compares them
subgroups.py     the effect within subgroups, with a test of interaction
report.py        their sections of a report
"""
