"""`fuse`: a compiler pass that finds the norms in a traced program and replaces them.

`docs/architecture.md` follows a program through these files, and lists their invariants.
"""
