"""One job at a time has an output folder."""

from autostage.operator.kube.client import CLAIMS, VOLUMES

A4 = ("A100", 4)
SHARED = {"claimName": "runs", "path": "shared"}


def test_the_holder_keeps_its_folder_while_suspended_and_across_a_restart_until_its_pods_have_gone(miniature):
    world = miniature(A4)
    world.submit("a/z-first", 1, output=SHARED)
    world.submit("a/second", 1, output=SHARED)
    world.submit("b/elsewhere", 1, output=SHARED)

    def suspend(value):
        raw = world.job("a/z-first").raw
        metadata = raw["metadata"] | {"generation": raw["metadata"]["generation"] + 1}
        world.put(raw | {"metadata": metadata, "spec": raw["spec"] | {"suspend": value}})
        world.advance(30, ticks=3)

    suspend(True)
    world.restart()
    world.advance(10)
    assert (world.sizes(), world.reason("a/second")) == ({"elsewhere": 1}, "OutputInUse")
    suspend(False)
    world.delete("a/z-first")
    world.advance(5)  # Its pod is still saving.
    assert world.reason("a/second") == "OutputInUse"
    world.advance(20, ticks=4)
    assert world.sizes() == {"elsewhere": 1, "second": 1}


def test_claims_of_two_namespaces_on_one_export_are_one_place(miniature):
    world = miniature(A4)
    exports = {"a": "/data", "b": "/data/shared/", "c": "/other"}
    usual = world.get

    async def get(kind, key):
        if kind == CLAIMS:
            return {"metadata": {}, "spec": {"accessModes": ["ReadWriteMany"], "volumeName": key[0]}}
        if kind == VOLUMES:
            return {"spec": {"nfs": {"server": "filer", "path": exports[key[1]]}}}
        return await usual(kind, key)

    world.get = get
    world.submit("a/secret-name", 1, output=SHARED | {"path": "shared/run"})
    world.submit("b/second", 1, output=SHARED | {"path": "run"})
    world.submit("c/third", 1, output=SHARED | {"path": "shared/run"})
    assert (world.sizes(), world.reason("b/second")) == ({"secret-name": 1, "third": 1}, "OutputInUse")
    assert "secret-name" not in world.job("b/second").status.message


def test_a_folder_inside_or_around_anothers_is_taken_and_one_beside_it_is_not(miniature):
    world = miniature(A4)
    for name, path in {
        "first": "exp/one",
        "around": "exp",
        "inside": "exp/one/x",
        "beside": "exp/one2",
    }.items():
        world.submit(f"a/{name}", 1, output=SHARED | {"path": path})
    assert world.sizes() == {"first": 1, "beside": 1}
