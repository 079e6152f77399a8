"""Saves and resumes training state in a form that any plan can load, and writes the finished model.

`manager.py` is the trainer's entry point. The folder's layout and ownership are in `runtime/output`.
"""
