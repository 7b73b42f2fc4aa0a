"""Polynomials for 2^x on [0, 1), lowest power first.

Each has the least maximum relative error among those with constant term 1, found by linear
programming on 4,001 evenly spaced points.
"""

EXP2_COEFFICIENTS = {
    2: (1.0, 0.665960942, 0.329932404),
    3: (1.0, 0.695116786, 0.227644991, 0.0770670421),
    4: (1.0, 0.693044845, 0.241280204, 0.0522424754, 0.0134266836),
}
EXP2_ERROR = {2: 2.1e-3, 3: 8.6e-5, 4: 2.9e-6}
