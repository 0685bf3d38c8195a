"""Reads chunks from the remotes, and checks them."""
