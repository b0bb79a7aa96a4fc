"""Multiple imputation that is compatible with the analysis's model (Bartlett et al. 2015).

table.py         a site's columns and their gaps, with a copy for each chain
conditional.py   one regression: the sites' sums, and the draw of its parameters
sampler.py       at a site: the gaps, drawn given the parameters
relations.py     exact relations between columns, which every draw keeps
pooling.py       at the coordinator: the cycles, and a fit to each completed table
rubin.py         the errors and tests of the pooled fits
"""
