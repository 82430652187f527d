"""The task families: what can be trained, and on what data. Start reading at `family`."""
