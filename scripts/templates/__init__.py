"""The parts of `check_templates.py`. `reference.py` shares no code with the gateway's learning."""
