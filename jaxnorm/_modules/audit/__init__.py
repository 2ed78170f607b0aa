"""What `audit` does in linen and NNX alike.

Each API watches a traced call of the model, and describes every layer of interest as a `Site`.
`judging.py` turns those into rows. It asks `recognition.py` whether a hand-written layer is a norm,
and `probing.py` how far a replacement is from the original.
"""
