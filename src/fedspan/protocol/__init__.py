"""A coordinator and real sites, over any `Transport`."""
