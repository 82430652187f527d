"""The server of a deployment: its folder, its processes, its invitations and its runs."""
