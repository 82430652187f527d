"""Real devices: certificates, enrolment, and the processes on the server and on a device."""
