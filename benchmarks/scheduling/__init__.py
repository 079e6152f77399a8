"""Mean job completion time under Autostage's admission, against gangs of a fixed size (simulated)."""
