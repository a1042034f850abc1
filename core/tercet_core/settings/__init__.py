"""The JSON that passes between the operator and its pods: settings one way, and reports the other."""
