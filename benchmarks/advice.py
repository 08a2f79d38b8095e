"""The first finding on real captures, against what mending the mistake gained by the wall clock."""

# By capture: its rule, and the gain in milliseconds.
MISTAKES = {
    "lm_naive_attention": ("unfused_attention", 31.9),
    "lm_f32": ("wide_matmul", 23.2),
    "lm_highest": ("wide_matmul", 184),
    "lm_odd_vocab": ("misaligned_matmul", 17.4),
    "lm_one_hot": ("one_hot_matmul", 6.3),
    "lm_scan": ("loop_copies", 6.3),
    "lm_offload": ("exposed_copy", 18.3),
    "moe": ("slow_scatter", 186),
}
