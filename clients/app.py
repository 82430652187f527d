"""The ClientApp of `flwr run .`, which is also what `fedpriv simulate` runs on its workers."""

from fedpriv.runs.flower_apps import client_app

app = client_app()
