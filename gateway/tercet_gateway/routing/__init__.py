"""Which workers serve a request, from what they hold and how busy they are. There is no I/O here."""
