"""Secure sums: the coordinator learns each total exactly, and no site's term.

    site:         answer ── terms.conceal ──▶ ring elements + masks ─┐
    coordinator:  answer ◀── totals.Totals ── their sum, unmasked ◀──┘

`ring` holds numbers exactly, `table` holds counts whose keys the sites do not share, `extremes`
finds a maximum from sums, and `masks` hides them all. With `signing`, sites add them up too.
"""
