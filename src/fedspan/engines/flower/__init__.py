"""Real sites, reached through a Flower SuperLink.

    coordinator ── mailbox ── SuperLink ══ TLS ══ client ── site

It only carries the messages of `fedspan.protocol`. All that it takes from below Flower's public
interface is in `internals`.
"""
