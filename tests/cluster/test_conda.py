"""The conda recipe is read and its requirements are solved. No package is built from it."""

import json
import tomllib

from support import ROOT, run


def test_the_recipe_can_be_solved_and_agrees_with_the_package(tmp_path):
    flags = ["--render-only", "--with-solve", "--output-dir", tmp_path]
    rendered = run("rattler-build", "build", "--recipe", ROOT / "native/packaging/conda", *flags)
    [recipe] = [it["recipe"] for it in json.loads(rendered)]
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    python = tomllib.loads((ROOT / "python/pyproject.toml").read_text())

    def listed(kind):
        return {it.replace(" ", "") for it in recipe["requirements"][kind]}

    assert recipe["package"]["version"] == workspace["version"]
    assert any(it.endswith(f">={workspace['rust-version']}") for it in listed("build"))
    assert listed("host") >= set(python["build-system"]["requires"])
    project = python["project"]
    assert listed("run") == {f"python{project['requires-python']}", *project["dependencies"]}
