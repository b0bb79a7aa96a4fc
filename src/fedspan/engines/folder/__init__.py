"""Real sites, reached through sealed files in a folder that may be shared or carried by hand.

    fedspan.txt                  tells the folder from a mistyped or unmounted one
    SITE/RUN-NUMBER.request      written by the coordinator
    SITE/RUN-NUMBER.reply        written by the site

Runs are numbered, so a site's latest request is the one whose name sorts last. No clock is read.
"""
