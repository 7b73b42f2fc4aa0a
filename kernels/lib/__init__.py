"""What the kernels for sm_90a share. It is no kernel itself, so it has no `spec.py`.

`hardware`, `shared`, `roles`, `pipeline`, `limits`, `planned`, `knobs` and `remedies` run on the
host, and need no DSL. The others are device code.
"""
