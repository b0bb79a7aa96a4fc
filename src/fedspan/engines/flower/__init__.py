"""Real sites, reached through a Flower SuperLink and SuperNodes.

    coordinator ── courier ── SuperLink ══ TLS ══ SuperNode ── site

`coordinator` and `site` are the two ends of the protocol, and exchange `letters`. Only `letters`,
`courier`, `link` and the two programs in `programs/` know Flower.
"""
