"""Trains the policy. Only this part of placement imports torch, and no search imports it."""
