from random import Random

from anchorbeat.beat.working_set import Timetable
from anchorbeat.store import END_OF_TIME


def test_it_agrees_with_a_sorted_dictionary():
    rng, timetable, expected = Random(1), Timetable(), {}
    for _ in range(6000):
        name, due, roll = f"n{rng.randrange(50)}", rng.randrange(100), rng.random()
        if roll < 0.6:
            timetable.discard(name)
            timetable.put(name, due, due)
            expected[name] = due
        elif roll < 0.9:
            timetable.discard(name)
            expected.pop(name, None)
        else:
            runs = sorted((at, n, at) for n, at in expected.items() if at <= due)
            assert list(timetable.take(due)) == runs
            expected = {n: at for n, at in expected.items() if at > due}
        assert {name: due for due, name, _ in timetable.runs.values()} == expected
        assert timetable.next_due() == min(expected.values(), default=END_OF_TIME)
