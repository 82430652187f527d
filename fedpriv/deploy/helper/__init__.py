"""The second server of secure aggregation: its files, its service and the first server's link."""
