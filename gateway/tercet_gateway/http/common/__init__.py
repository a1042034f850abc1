"""What the APIs share: reading bodies, common parameters, authentication, errors and server-sent events."""
