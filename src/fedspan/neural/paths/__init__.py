"""Ways to compute the same outputs and gradients for a group of sites.

`loop` runs any module, a site at a time. `vmapped` runs many sites through `torch.vmap`. `dense`
runs a chain of linear layers as batched products, and `span` does so without a copy of the first
layer for each site. `plan` finds out which of them a module allows.
"""
