"""Pipeline schedules: the order of each stage's forward and backward passes in one step.

To add one, write a file like `gpipe.py`, list it in `table.py`, and add its name to the API's `Schedule`.
An order must not deadlock while sends do not block, and each chunk must take its micro-batches in rising
order. The runtime runs whatever order a plan lists.

The API cannot read `ScheduleTraits`. So a schedule that splits its backward passes also goes in
`SPLIT_BACKWARD_SCHEDULES`, and one that can shard in `api/resources/rules.py`. A test checks both.
"""
