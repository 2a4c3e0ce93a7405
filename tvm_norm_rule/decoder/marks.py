"""The attributes by which the profiler knows its way around a module of `from_transformers`."""

# On the function that has a step's kernels, it names the public function that calls it.
STEP_ATTRIBUTE = "tvm_norm_rule.step_of"
# On that function too: the most tokens that a text can have, or that one call reads of a prompt.
LIMIT_ATTRIBUTE = "tvm_norm_rule.most_tokens"
# On a step's first kernel. Its last output has the positions, which count up from its first number.
POSITIONS_ATTRIBUTE = "tvm_norm_rule.makes_positions"
# On the attention: how many of the last keys a query reads, which the kernel's loops do not show.
# Its inputs are the queries, the keys, the values and the positions.
WINDOW_ATTRIBUTE = "tvm_norm_rule.attention_window"
