"""Pipeline schedules: the order of each stage's forward and backward passes in one step.

To add one, write a file like `gpipe.py`, list it in `table.py`, and add its name to the API's `Schedule`.
An order must not deadlock while sends do not block, and each chunk must take its micro-batches in rising
order. The runtime runs whatever order a plan lists.

The API cannot read `ScheduleTraits`, so it names the schedules that can shard or that split their backward
passes, in `api/resources/rules.py`; a test holds the two together. One that splits them must also be named
beside `zero-bubble` in `api/schedule/plan_check.py` and `runtime/parallel/pipeline/engine.py`.
"""
