"""`tercet plan`: predicts a model's speed and cost on hardware, from the hardware's published figures."""
