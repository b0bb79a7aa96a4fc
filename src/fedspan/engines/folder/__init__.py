"""Real sites, reached through sealed files in a folder that may be shared or carried by hand.

    SITE/RUN-NUMBER.request      written by the coordinator
    SITE/RUN-NUMBER.reply        written by the site

A run's name starts with its time, so a site's latest request is the one whose name sorts last.
"""
