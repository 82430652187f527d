"""What a comparison shows: intervals, differences, what a score takes to reach, the conclusion."""
