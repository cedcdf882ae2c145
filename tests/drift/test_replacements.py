"""A replacement of code that has changed is refused, unless it says why not, or only a feature needs it."""

import json

import pytest

OLD = "def free(blocks): return blocks * 16\ndef tokens(blocks): return free(blocks)\ndef other(): return 7\n"
REWRITTEN = OLD.replace("blocks * 16", "16 * blocks")
OTHER_MEANING = OLD.replace("blocks * 16", "blocks").replace(
    "return free(blocks)", "return free(blocks) * 16"
)
START = "import acme, toy.core as core; print(core.other()); print(core.tokens(2))"


def lock(shop, options=""):
    shop.pack(f"""
        def agrees(original, replacement):
            print("compared")
            return original(3) == replacement(3)
        @pack.replace("toy.core:free", reason="Test.", {options})
        def free(blocks): return blocks * 16
    """)
    shop.lock(shop.wheel("1.0", OLD))


def forecast(shop, core):
    (release,) = json.loads(shop.check(shop.wheel("2.0", core), "--json").stdout)["releases"]
    return release["would_run"], release["refused_features"]


def test_it_is_refused_by_default_and_the_diff_is_shown(shop):
    lock(shop)
    shop.install("2.0", OTHER_MEANING)
    done = shop.python(START)
    assert (done.returncode, done.stdout) == (
        1,
        "",
    ) and "the code that it replaces has changed" in done.stderr
    assert "-    return blocks * 16" in shop.check(shop.wheel("2.0", OTHER_MEANING)).stdout


def test_an_independent_one_runs(shop):
    lock(shop, "independent='It only probes the device.'")
    shop.install("2.0", REWRITTEN)
    assert shop.python(START).stdout.split() == ["7", "32"]
    assert forecast(shop, REWRITTEN) == (True, [])


def test_a_comparison_decides_and_runs_once_for_each_code(shop):
    lock(shop, "compare=agrees")
    shop.install("1.0", OLD)
    assert shop.python(START).stdout.split() == ["7", "32"]
    shop.install("2.0", REWRITTEN)
    assert [shop.python(START).stdout.split() for _ in range(2)] == [["compared", "7", "32"], ["7", "32"]]
    assert forecast(shop, REWRITTEN) == (None, [])
    shop.install("2.0", OTHER_MEANING)
    for _ in range(2):
        done = shop.python(START)
        assert (
            done.stdout.split() == ["compared"]
            and "comparison with the new code does not pass" in done.stderr
        )


def test_drift_in_a_feature_refuses_that_feature_alone(shop):
    lock(shop, "feature=pack.feature('counting', entries=['toy.core:tokens'])")
    shop.install("2.0", OTHER_MEANING)
    done = shop.python(START)
    assert done.stdout.split() == ["7"] and "runs without counting" in done.stderr.splitlines()[-1]
    assert forecast(shop, OTHER_MEANING) == (True, ["counting"])
    assert forecast(shop, OTHER_MEANING.replace("tokens", "renamed")) == (False, []), "nothing would guard it"


def test_a_refused_feature_leaves_the_other_targets_of_its_patch(shop):
    shop.pack("""
        rare = pack.feature("rare")
        @pack.wrap("toy.core:other", reason="Test.")
        @pack.wrap("toy.core:gone", feature=rare, reason="Test.")
        def double(original): return 2 * original()
    """)
    shop.lock(shop.wheel("1.0", OLD + "def gone(): ..."))
    shop.install("2.0", OLD)
    done = shop.python("import acme, toy.core; print(toy.core.other()); acme.rare.require()")
    assert done.stdout == "14\n" and "DriftError: toy 2.0 runs without rare" in done.stderr


@pytest.mark.parametrize(
    "declaration", ["", "pack.implements('toy.core:Platform', reason='It is for plugins.')"]
)
def test_an_override_is_a_replacement_unless_it_implements_an_interface(shop, declaration):
    shop.pack(f"""
        {declaration}
        def make():
            from toy.core import Platform
            class Ours(Platform):
                def name(self): return "xpu"
    """)
    core = "class Platform:\n    def name(self): return 'cuda'"
    shop.lock(shop.wheel("1.0", core))
    assert forecast(shop, core.replace("cuda", "rocm")) == (bool(declaration), [])


def test_two_replacements_of_one_function_are_refused(shop):
    lock(shop)
    shop.pack(
        (shop.root / "acme.py").read_text().split("\n", 2)[2]
        + "pack.replace('toy.core:free', reason='Test.', name='again')(lambda blocks: 0)"
    )
    assert forecast(shop, OLD) == (False, [])
