"""What lies between any HTTP API and the dispatcher.

    question.py -> tokenising.py -> a `Request` for each prompt -> the workers -> answer.py

`Gateway.generate` takes a question along that path, once for each turn of the model. A visit (visit.py)
is the client's whole request around those turns: its place in the queue, and its usage record.
"""
