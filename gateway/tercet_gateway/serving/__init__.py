"""Serves a request, whichever HTTP API it came from. `Gateway.generate` has the main flow:

InferenceRequest -> preprocessing -> an EngineRequest for each prompt
                 -> a Generation for each choice -> the workers -> RequestOutput
"""
