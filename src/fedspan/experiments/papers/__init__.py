"""The papers' figures and tables. No module here imports an extra until it runs."""
