"""The ServerApp of `flwr run .`."""

from fedpriv.runs.flower_apps import server_app

app = server_app()
