"""Unknown settings keys, and which settings may change when a run is resumed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import medloom
from medloom.core.settings import COMMON_NAMES, flatten
from medloom.io.files import read_yaml
from medloom.methods import registry
from medloom.training.request import Request

from support.commands import contents, model_bytes
from support.phantoms import TINY
from support.runs import crashing_at


def message_for(recipe, key):
    with pytest.raises(medloom.UserError) as error:
        Request.read(recipe, {key: "1"}).config()
    return str(error.value)


@pytest.mark.parametrize(
    ("recipe", "key", "suggestion"),
    [
        ("hyspark-small", "patch_size", "crop"),
        ("hyspark-small", "data.patch_size", "crop"),
        ("hyspark-small", "patchsize", "crop"),
        ("byol-small", "patch_size", "images.size"),
        ("classify-small", "patch_size", "crop or images.size"),
        ("hyspark", "gradient_checkpointing", "recompute"),
        ("segment", "deep_supervision", "supervised_scales"),
        ("classify", "optimizer.learning_rate", "optimizer.lr"),
        ("sat-small", "preprocessing.spacing_mm", "preparation.spacing_mm"),
        ("segment", "batchsize", "batch_size"),
    ],
)
def test_an_unknown_key_gets_the_matching_setting_as_a_suggestion(recipe, key, suggestion):
    assert f"{key} is not a setting. Did you mean {suggestion}?" in message_for(recipe, key)


@pytest.mark.parametrize(
    ("recipe", "key"),
    [("segment", "banana"), ("segment", "optimizer.xyzzy"), ("byol", "deep_supervision")],
)
def test_a_key_that_resembles_no_setting_gets_no_suggestion(recipe, key):
    assert f"{key} is not a setting.\n" in message_for(recipe, key)


@given(st.text("jqxz0123456789", min_size=3, max_size=12))
def test_gibberish_gets_no_suggestion(key):
    assert "Did you mean" not in message_for("segment-small", key)


def test_every_common_name_maps_to_existing_keys():
    keys = set()
    for recipe in registry.recipe_files():
        settings = Request.read(recipe, {}).config().tree()
        keys |= {*settings, *flatten(settings)}
    assert {key for candidates in COMMON_NAMES.values() for key in candidates} <= keys


def test_only_speed_memory_and_location_settings_may_differ_on_resume():
    changeable = set()
    for recipe in registry.recipe_files():
        config = Request.read(recipe, {}).config()
        changeable |= {
            key for key in flatten(config.tree()) if not config.resume_rule(key).is_strict
        }
    assert changeable == {
        *("device", "devices", "threads", "workers", "micro_batch_size", "window.batch"),
        *("recompute", "tf32", "device_memory_gb", "atlas.micro_batch_size"),
        *("save_every", "validate_every", "validation_cases", "epochs"),
        *(
            "data.sources",
            "data.masks",
            "data.label_table",
            "keep_every",
            "tracker",
            "init",
            "base",
            "base.image",
            "base.text",
        ),
    }


VIT = TINY["classify-small"] | {
    "backbone.name": "test_vit",
    "backbone.options.depth": 1,
    "save_every": 2,
}


def test_an_omitted_setting_keeps_its_saved_value(pictures, tmp_path):
    """The number of heads changes no tensor's shape, so loading would not catch it."""
    first = VIT | {"backbone.options.num_heads": 4}
    with crashing_at(3):
        medloom.train("classify-small", pictures, tmp_path / "run", steps=5, set=first)

    resumed = medloom.train("classify-small", out=tmp_path / "run").run

    reference = medloom.train("classify-small", pictures, tmp_path / "twin", steps=5, set=first).run
    other = medloom.train("classify-small", pictures, tmp_path / "other", steps=5, set=VIT).run
    assert model_bytes(resumed) == model_bytes(reference) != model_bytes(other)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"backbone.options.num_heads": 4}, "num_heads: not set in the run, 4 now"),
        ({"optimizer.groups.encoder.lr_scale": 2}, "encoder.lr_scale: not set in the run, 2.0"),
        ({"images.mean": [0.1]}, r"images.mean: .* in the run, \[0.1, 0.1, 0.1\] now"),
        ({"init": "timm:resnet18"}, "init: not set in the run, timm:resnet18 now"),
    ],
)
def test_an_explicit_setting_that_differs_is_refused(pictures, tmp_path, change, difference):
    with crashing_at(1):
        medloom.train("classify-small", pictures, tmp_path, steps=2, set=VIT)
    before = contents(tmp_path)

    with pytest.raises(medloom.UserError, match=difference):
        medloom.train("classify-small", pictures, tmp_path, steps=2, set=VIT | change)

    assert contents(tmp_path) == before


def test_the_original_command_resumes_after_the_recipe_has_changed(phantoms, tmp_path, monkeypatch):
    """A later release has other defaults, and plans another patch size for an explicit `auto`."""
    settings = TINY["segment-small"] | {"steps": 5, "save_every": 2, "crop": "auto"}
    with crashing_at(3):
        medloom.train("segment-small", phantoms, tmp_path / "run", set=settings)
    reference = medloom.train("segment-small", phantoms, tmp_path / "twin", set=settings).run
    recipe = registry.recipe_file("segment-small").read_text() + "seed: 7\n"
    recipe = recipe.replace("foreground: 0.75", "foreground: 0.9")
    (tmp_path / "segment-small.yaml").write_text(recipe)
    files = registry.recipe_files() | {"segment-small": tmp_path / "segment-small.yaml"}
    monkeypatch.setattr(registry, "recipe_files", lambda: files)
    monkeypatch.setattr("medloom.methods.planning.planner.plan_patch_size", lambda *_: (8, 8, 8))

    resumed = medloom.train("segment-small", phantoms, tmp_path / "run", set=settings).run

    assert model_bytes(resumed) == model_bytes(reference)
    fresh = medloom.train("segment-small", phantoms, tmp_path / "new", set=settings).run
    saved = read_yaml(fresh / "config.yaml")
    assert (saved["seed"], saved["crop"]) == ("7", ["8", "8", "8"])


def test_a_run_resumes_with_its_init_and_its_fitted_values(image_encoder, pictures, tmp_path):
    settings = {"images.std": [0.3], "batch_size": 8, "steps": 3, "save_every": 1}

    def train(name, **arguments):
        return medloom.train(
            "classify-small", pictures, tmp_path / name, set=settings, **arguments
        ).run

    with crashing_at(2):
        train("run", init=image_encoder)

    assert model_bytes(train("run")) == model_bytes(train("twin", init=image_encoder))


def test_a_typed_auto_keeps_the_saved_size_of_the_validation(pictures, tmp_path):
    def train(cases):
        settings = VIT | {"validation_cases": cases}
        medloom.train("classify-small", pictures, tmp_path, steps=3, set=settings)

    with crashing_at(2):
        train(5)

    train("auto")

    assert len((tmp_path / "validation.csv").read_text().splitlines()) == 1 + 5
    assert "12 validation (5 scored)" in (tmp_path / "report.html").read_text()
    assert '"validation cases scored": 5' in (tmp_path / "model" / "README.md").read_text()


def test_a_setting_that_has_no_effect_is_named(pictures, tmp_path, capsys):
    settings = VIT | {"crop": [8, 8, 8], "augment.flip": [0, 0, 0], "views.flip": 0}
    run = medloom.train("classify-small", pictures, tmp_path / "run", steps=1, set=settings).run
    assert "with the timm encoder: augment, crop.\n" in capsys.readouterr().err

    medloom.train(run / "config.yaml", out=tmp_path / "again")
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"optimizer": "adamw"}, "such as optimizer.name"), ({"crop": [64, 64]}, "the last is 1")],
)
def test_a_value_of_the_wrong_form_is_told_the_right_one(settings, remedy):
    with pytest.raises(medloom.UserError, match=remedy):
        Request.read("segment-small", settings).config()


def test_a_recipe_states_only_what_differs_from_the_one_that_it_names():
    byol, simsiam = (flatten(Request.read(name, {}).recipe) for name in ("byol", "simsiam"))
    assert {key for key in simsiam if simsiam[key] != byol.get(key)} == {
        "recipe",
        "target_momentum",
    }
    assert simsiam.keys() > byol.keys() and simsiam["recipe"] == "simsiam"
