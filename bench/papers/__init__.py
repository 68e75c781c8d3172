"""The tables and figures of the DGSLN and IDGL papers, behind `bench/reproduce.py`."""
