"""What lets one server reach many devices: the notice, the front desk and a device's watch."""
