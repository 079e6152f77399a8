"""A plan on its way, with its costs. Every placer is judged through these types.

A `ParallelConfig` on a `DeviceMapping` is a `Candidate`. A candidate with its cuts is a `Split`, which has a
simulated step time and a memory footprint, and which `plan_builder` writes out as a `Plan`. A
`BranchedSplit` is a split whose chunks form a graph.
"""
