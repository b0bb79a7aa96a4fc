"""Flower's SuperLink and SuperNode, started with what their own commands have no option for.

These reach below Flower's public interface, which is why the extra pins one minor release.
"""
