"""The differentiable building blocks of every op.

`lowering` turns an op's arguments into a job. `select`, `attend`, `edges`, `sparse` and `unit_rows`
each hold a registered torch op that calls a back end, beside its gradient. `registration` joins the
two.
"""
