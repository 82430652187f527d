"""Local training of any model: a task, one user's update, and a cohort's clipped sum."""
