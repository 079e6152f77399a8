import io

from rich.console import Console

from autostage.api.documents.plan import Chunk, Plan, Source, Stage
from autostage.cli.terminal.plan_table import print_plan


def printed(layers="embed to h.3.mlp", nodes=("gpu-a",), chunks=(), **fields):
    stage = Stage(
        nodes=list(nodes),
        layers=layers,
        parameters=124_400_000,
        peak_memory_bytes=3 * 2**29,
        busy_seconds=0.125,
        actions=[],
    )
    plan = Plan(
        fingerprint="",
        placer="dp",
        device_type="gpu",
        step_seconds=1.5,
        microbatches=4,
        micro_batch_size=1,
        chunks=list(chunks),
        stages=[stage, stage.model_copy(update={"recompute": True})],
        pods=[],
        **fields,
    )
    output = io.StringIO()
    print_plan(plan, Console(file=output, width=80))
    return output.getvalue()


def test_the_summary_and_a_row_for_each_stage():
    lines = [" ".join(line.split()) for line in printed(replicas=2, tensor=2, sharded=True).splitlines()]
    assert lines[0] == "Plan: 2 stages (1f1b) x 2 replicas (FSDP) x tensor 2 on 8 GPUs (placer: dp)"
    assert lines[1] == "Step: 4 micro-batches of 1 sample per replica, predicted to take 1.50 s"
    assert lines[6:8] == [
        "0 gpu-a embed to h.3.mlp 124.4M 125 ms 1.5 GiB",
        "1 gpu-a embed to h.3.mlp (recomputed) 124.4M 125 ms 1.5 GiB",
    ]


def test_the_speed_and_the_techniques_are_in_the_users_terms():
    sharding = {"sharded": True, "shards": 2, "shard_level": "gradients", "offload": True}
    sizes = {"tokens_per_sample": 3000, "steps": 7200, "step_flops": 6e14, "peak_flops_per_second": 1e15}
    text = " ".join(printed(replicas=4, context=2, expert=8, **sharding, **sizes).split())
    assert "x 4 replicas (FSDP) x context 2, with experts over 8 on 16 GPUs" in text
    assert "Speed: 32,000 tokens a second, 40% of the GPUs' peak; 3.0 hours for 7200 steps" in text
    assert "Sharding: over 4 devices; weights are gathered once a step" in text
    assert "the optimizer's state is in host memory" in text


def test_a_branched_plan_shows_what_feeds_what():
    links = [(0, []), (1, [0]), (0, [0]), (0, [1, 2]), *[(1, [])] * 20]
    chunks = [Chunk(stage=s, start=0, stop=0, sources=[Source(chunk=c) for c in fed]) for s, fed in links]
    lines = [" ".join(line.split()) for line in printed(chunks=chunks, branched=True).splitlines()]
    assert lines[0] == "Plan: 2 stages (1f1b) on 2 GPUs, in 24 chunks (placer: dp)"
    assert lines[-2:] == ["0 0 2<-0 3<-1,2", "1 1<-0 4 5 6 7 8 9 10 11 12 13 and 10 more"]


def test_long_names_wrap_and_cost_no_figure_its_place():
    text = printed("Q" * 160, [f"ip-10-0-0-{index}.us-west-2.compute.internal" for index in range(40)])
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("Q") == 320 and "…" not in text
    assert all(text.count(figure) == 2 for figure in ("124.4M", "125 ms", "1.5 GiB", "38"))


def test_user_text_is_not_markup():
    text = printed("[red]x[/blue]", notes=["if x[/i] :smile:"])
    assert "[red]x[/blue]" in text and "Note: if x[/i] :smile:" in text
