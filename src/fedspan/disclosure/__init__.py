"""What a site checks before anything leaves it.

A floor is the fewest rows that a sum may rest on. Start with `gate.py`, which decides whether an
answer leaves. It draws on the other files:

- `floors.py` counts the rows behind each column and level, and words the refusals.
- `prepared.py` finds those counts for the arrays that a model makes of the rows.
- `singling.py` searches a matrix for a few rows that its columns together would single out.
- `repairs.py` makes the harmless changes that save an analysis from being refused.
"""
