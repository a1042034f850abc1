"""`tercet plan`: what hardware would do with a model and its traffic, worked out from published figures."""
