"""Finds out how a model writes its replies, by rendering probe conversations with its chat template.

model_format.py    the whole procedure, and the check that its result parses a fresh rendering
style.py           the shape in which the template takes messages
turns.py           cuts the assistant's turn out of a rendering
sections.py        the markers around reasoning and answers
calls.py           the text around calls, and arguments.py that around tagged arguments
written.py         the formats and habits that no rendering reveals
"""
