"""The cut-offs that several rules share. One that a single rule needs stands beside that rule."""

# Parts of a whole.
NOTABLE = 0.01  # Less would be shown as 0%.
NOISE = 0.02  # Two captures of one program differ by less, as `lm_base` and `lm_base_again` do.
NEARLY_ALL = 0.9

SKEWED = 0.1  # of the usual step. A mean that lies further from it gets a note.
SLOW = 1.2  # times the usual duration
CLEARLY = 4  # Of two ways to pair events, one wins if it is this many times better.
REPEATS = 3  # the fewest that tell a habit from an accident

LATENCY_PS = 250 * 10**6  # the most that an idle device takes to start, and a host to notice an end
MOST_SKEW_PS = 10 * 10**9  # between a device's clock and its host's: twice the most seen in real captures
