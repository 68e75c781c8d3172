"""Small tables with known answers."""

import csv

import numpy as np

HEADER = ["id", "length", "mass", "colour", "kind"]
CLASSES = ["007", "rosé", "=1+1"]
ODD_IDS = ["0001", "Zoë", 'a, "b" <&>', "=cmd()", "-5", "@home", "1e3", "NA", "two\nlines"]
SIZE = 48


def rows(size=SIZE, seed=0, ids=ODD_IDS):
    """Row i is of class i % 3, well apart from the others. The first half has labels."""
    noise = np.random.default_rng(seed).normal(0, 0.3, (size, 2))
    return [
        [
            ids[i] if i < len(ids) else f"{seed}{i:04d}",
            f"{3 * (i % 3) + a:.2f}",
            f"{1000 * (5 - (i % 3 == 1) * 3 + b):.1f}",
            ("red", "blue")[i % 2],
            CLASSES[i % 3] if i < size // 2 else "",
        ]
        for i, (a, b) in enumerate(noise)
    ]


def truth(size=SIZE):
    return [CLASSES[i % 3] for i in range(size)]


def write(path, lines):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(lines)
    return path


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def columns(lines):
    return dict(zip(HEADER, map(list, zip(*lines, strict=True)), strict=True))
