"""Secure sums: the parties learn each total, and no site's term.

    site:         answer ── terms.conceal ──▶ ring elements + masks ─┐
    coordinator:  answer ◀── totals.Totals ── their sum, unmasked ◀──┘

`ring` holds numbers, `table` and `tally` hold those whose keys the sites do not share, `extremes`
finds a maximum from sums, and `masks` hides them all. With `signing`, sites add them up too.
"""
