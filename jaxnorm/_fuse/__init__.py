"""`fuse` and `audit`: a compiler pass that finds the norms in a traced program.

`program.py` reads a jaxpr. `reading.py` turns its steps into the sums of `algebra.py`,
`matching.py` compares those with a norm's formula, and `neighbours.py` adds what lies around it.
`rewriting.py` runs the program with our function in the norms' places, and `report.py` tells what
was found.
"""
