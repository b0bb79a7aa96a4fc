"""Measurements for the manual. As a package, it comes before the one that Opacus installs."""
