"""What a site checks before anything leaves it.

A floor is the fewest people that a sum may rest on. There are two checks. `screening.py` tests the
whole plan on the file's own columns before any sum leaves, and `gate.py` then tests each answer.
They draw on the other files:

- `footprints.py` lists the sets of people that the plan's totals, and their differences, sum over.
- `cells.py` splits such a set by a model's terms, and counts the people in each cell.
- `floors.py` says when other sites' people make up for a small cell, and words the refusals.
- `reported.py` chooses which of a site's counts it pools with the others'.
- `relations.py` lets a small site test its rows against the relations that larger ones see.
- `naming.py` finds the columns that name the sites.
- `prepared.py` finds the cells of the arrays that a model makes of the rows.
- `singling.py` searches a matrix for a few rows that its columns together would single out.
- `repairs.py` makes the harmless changes to those arrays that save an analysis from being refused.
"""
