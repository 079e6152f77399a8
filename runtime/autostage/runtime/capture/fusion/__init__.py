"""Finds runs of a program's ops that one fused op can stand for, and puts that op in their place."""
