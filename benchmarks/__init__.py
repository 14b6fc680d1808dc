"""jaxloo's benchmarks. From the repository's root, `python -m benchmarks --help` says how to run them.

__main__.py    the command, and the tables that it prints
harness.py     times one side of a row in a fresh process
row.py         what a row is
rows/          the rows, by topic
data.py        their data
floors.py      the least time that their arithmetic allows
interfaces.py  a second command, which times every public function eagerly, under jit and under vmap
one_step.py    a third, which measures how far a family's one-step LOO is from refitting
"""
