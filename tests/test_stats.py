"""The statistics, against SciPy and against exact sums."""

import math

import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from canary.judge import stats
from canary.judge.stats import Tally

tallies = st.integers(1, 300).flatmap(lambda n: st.builds(Tally, st.integers(0, n), st.just(n)))


@given(tallies, tallies)
def test_fishers_test(trials, controls):
    table = [[each.events, each.total - each.events] for each in (trials, controls)]
    expected = scipy.stats.fisher_exact(table, alternative="greater").pvalue
    assert stats.fisher_chance(trials, controls) == pytest.approx(expected)


@given(tallies)
def test_the_stated_power_is_clopper_and_pearsons_bound_rounded_up(tally):
    passing = min(tally.events, tally.total - 1)
    exact = scipy.stats.beta.ppf(0.95, passing + 1, tally.total - passing)
    assert exact - 1e-9 <= stats.detectable_rate(passing, tally.total) <= exact + 2e-4


@given(st.integers(1, 3000), st.floats(0.001, 0.6))
def test_how_many_misses_a_rate_explains(total, rate):
    most = stats.most_by_chance(total, rate, 0.025)
    assert scipy.stats.binom.sf(most - 1, total, rate) >= 0.0249
    assert scipy.stats.binom.sf(most, total, rate) <= 0.0251


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_looking_after_every_pair_keeps_false_alarms_under_the_stated_chance(rate):
    """Sums over every path of 60 looks. Fisher's test, used so, exceeds its own level."""

    def false_alarms(test, level=0.01):
        paths, alarms = {(0, 0): 1.0}, 0.0
        for n in range(1, 61):
            after = {}
            for (trials, controls), chance in paths.items():
                for a, b in ((0, 0), (0, 1), (1, 0), (1, 1)):
                    step = math.prod(rate if missed else 1 - rate for missed in (a, b))
                    counts = trials + a, controls + b
                    after[counts] = after.get(counts, 0) + chance * step
            paths = {c: p for c, p in after.items() if test(Tally(c[0], n), Tally(c[1], n)) > level}
            alarms += sum(after.values()) - sum(paths.values())
            paths = {counts: chance for counts, chance in paths.items() if chance > 1e-10}
        return alarms

    assert false_alarms(stats.chance_at_any_look) <= 0.01
    assert rate < 0.1 or false_alarms(stats.fisher_chance) > 0.01
