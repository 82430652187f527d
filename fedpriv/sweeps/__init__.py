"""Many runs side by side: the plan of a comparison, its tuning and its folder."""

INDEX_FILE = "comparison.json"  # which makes a folder a comparison's
