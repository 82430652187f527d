"""Many runs side by side: the plan of a comparison, its tuning and its folder."""
