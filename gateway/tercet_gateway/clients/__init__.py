"""Finding workers and talking to them. Only this package knows the engines' messages."""
