"""A patch that is switched off takes its seams out of the check, and changes nothing else."""

CORE = """
    class Settings:
        def __getattr__(self, name): return 2
    class Runner:
        def __init__(self): self.limit = 1
    def plan(settings: Settings): return 1
    def run(runner: Runner): return 1
"""
PACK = """
    @pack.wrap("toy.core:plan", reason="Test.")
    def scale(original, settings): return original(settings) * settings.limit

    @pack.wrap("toy.core:run", reason="Test.")
    def bound(original, runner): return original(runner) * runner.limit
"""


def test_its_member_is_not_taken_for_another_of_the_same_name(shop, lock_once):
    lock_once(PACK, CORE)
    shop.install("1.0", CORE)
    script = "import acme, toy.core; print(toy.core.plan(toy.core.Settings()))"
    done = shop.python(script, DLPATCH_DISABLE="acme.bound")
    assert done.stdout == "2\n", done.stderr
