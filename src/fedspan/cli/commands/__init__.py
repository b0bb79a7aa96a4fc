"""One command a module, named after it.

`command` is its function, or its Typer group. A command that trains also has
`execute(arguments, job) -> RunRecord`, which `fedspan resume` can call again, or else its own
`resume(arguments, job)`.
"""
