"""Seeded damage, for the property that a parser gives either a value or its own error, and soon."""

import copy
import random
import time
from collections import Counter

_EDGES = (
    b"\0",
    b"\xff",
    b"\x80",
    b"\x7f",
    bytes(8),
    b"\xff" * 4,
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    b"\xff\xff\x7f\x7f",
)
_ODD_VALUES = (
    *(None, True, 0, -1, 2**31, 2**64, 10**400, 1e38, -1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "\0", "\ud800", "²", "a,b=c", "~x", "../x", "9" * 5000, "x" * 5000),
    *([], [[]], [None], [1, 2, 3], ["x"], {}, {"": None}, {"key": []}, [{"key": {}}]),
)
_MAX_CPU_S = 2


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 5))):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        match chance.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + chance.randint(1, 16)]
            case 2:
                data[at:at] = data[other : other + chance.randint(1, 64)]
            case 3 | 4:
                edge = chance.choice(_EDGES)
                data[at : at + len(edge)] = edge
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def garbled(document, chance):
    """With one value, at any depth, removed or replaced by an odd one."""
    holder = document = copy.deepcopy(document)
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.85):
            break
        holder = holder[key]
    if chance.random() < 0.1:
        del holder[key]
    else:
        holder[key] = chance.choice(_ODD_VALUES)
    return document


def survives(parse, sound, errors, rounds, harm=damaged):
    """`parse` asserts what must hold of anything that it accepts. A failure's note names the seed."""
    parse(sound)
    outcomes = Counter()
    for seed in range(rounds):
        began_s = time.process_time()
        try:
            parse(harm(sound, random.Random(seed)))
            outcomes["accepted"] += 1
        except errors as error:
            outcomes["refused"] += 1
            assert str(error), f"seed {seed}"
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        assert time.process_time() - began_s < _MAX_CPU_S, f"seed {seed}"
    assert outcomes["refused"], "the damage never mattered"
