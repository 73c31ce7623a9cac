"""Actors on Ray. Only the gateway's process and the actors' import it."""
