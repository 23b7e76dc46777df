"""Every number of the default rule for floats, which docs/tolerances.rst explains.

A rounding is half the distance from 1 to the next value of a dtype. A tensor's scale is its root mean square.
``test_limits.py`` pins each number. After a change, run ``python -m benchmarks.calibration`` too.
"""

# The error limit
FACTOR = 48  # times eager's error; another order of summation alone has given 17
FACTOR_IN_16_BITS = 4  # there nearly all error is the rounding of results, which is alike in any implementation
FACTOR_IN_8_BITS = 2
WORST_RUN = 2  # times the error of the worst nudged run, in which a threshold such as a ReLU's may have tipped
FLOAT64_ROUNDING = 2.1e-9  # such code often has a step in float32, which no run of ours can tell
SMALL_ELEMENTS = 0.1  # the quantile that stands for a small element
TYPICAL_ELEMENT = 64  # times a small one, at most, so that a mask's huge values do not hide the rest
HUGE_ELEMENT = 1e4  # times a small one; the errors of such elements excuse none in the rest
NEGLIGIBLE = 2.5e-4  # of the scale; it admits fast functions, such as exp(x) - 1 for expm1

# A tensor that is zero but for rounding
ZERO_IN_FLOAT64 = 1e-3  # of eager's error
ZERO_IN_EAGER = 0.125  # of the largest scale among the results
ZERO_ROUNDINGS = 64  # of that largest scale are allowed,
ZERO_AT_MOST = 1e-5  # but no more than this

# The closer look in 16 bits. The first three are in roundings, and are always allowed.
LEAST_RMS = 2
LEAST_PEAK = 3
LEAST_SLOPE = 2.1  # two roundings of one factor can scale a whole tensor
WORST_RUN_IN_16_BITS = 1.3  # times its RMS error, and its peak
ZEROED = 2  # times the worst run's error in elements that are exactly zero
MEDIAN_PEAK = 0.9  # times the median run's, for an output that has many elements and no tipped run
MANY_ELEMENTS = 512
TIPPED = 2.2  # times the median peak
SLOPE = 3.5  # standard deviations of the nudged runs' slopes,
SLOPE_OF_FEW = 6  # times 1 + this / sqrt(elements), as the slope of a few elements has heavier tails,
LEAST_SCATTER = 0.45  # times the result's scatter over the nudged runs', between this and 1
SLACK = 2  # times every limit, for a result that shares no rounding with eager

# Nudged runs. A nudge moves a value by up to so many times its dtype's eps.
USUAL_RUNS = 3
MORE_RUNS_IN_16_BITS = 9
NUDGE = 1
NUDGE_IN_16_BITS = 0.5
RARE_RUNS = 9
RARE_NUDGE = 4
RARE_NUDGE_IN_16_BITS = 0.75
ROUND_BITS = 4  # a value with no more significant bits is not moved

# When a further run is trusted
TRUSTED_ERROR = 1e-4  # of the scale; beyond it, the float64 run has probably computed something else
TRUSTED_ERROR_IN_16_BITS = 0.25
TRUSTED_WITH_DRAWS = 2  # times what nudges do to eager
LARGEST_NUDGE = 0.125  # of the largest element; beyond it, the device has garbled a copy

# When a write that only eager has made is a real one
WRITE_ERROR = 0.5  # of the change in float64, at most, for eager to agree on an element
CLEAR_WRITE = 3  # roundings in one such element are enough,
WRITTEN_SHARE = 0.1  # and so is any change in this share of the elements
