import json
import random
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest
import yaml

from txl.config import Config, config_from_dict, config_to_dict, load_config, redact, stated_settings
from txl.config.files import presets
from txl.config.schema import SETTINGS
from txl.errors import InputError


def test_later_layers_win(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/first.yaml").write_text("base: enwik8\nn_layer: 3\nlr: 0.1\nseed: 1\n")
    (tmp_path / "sub/second.yaml").write_text("base: first.yaml\nlr: 0.2\nseed: 2\n")
    config = load_config(tmp_path / "sub/second.yaml", seed=3)
    assert (config.clip, config.d_model, config.n_layer, config.lr, config.seed) == (0.25, 512, 3, 0.2, 3)
    assert config.train_url == "runs/second"


def test_a_mapping_or_a_config_is_a_source_too():
    config = load_config({"base": "enwik8", "n-layer": 3})
    assert load_config(config) == config
    assert (load_config(config, seed=5).n_layer, config.d_model) == (3, 512)


def test_stated_settings_holds_no_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("clamp_len: 5\ndata: here\n")
    assert stated_settings(tmp_path / "a.yaml", mem_len="0") == {"clamp_len": 5, "datadir": "here", "mem_len": 0}


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", 1, 1.0),
        ("max_step", "4e5", 400000),
        ("max_step", "400_000", 400000),
        ("seed", "010", 10),
        ("seed", np.int64(7), 7),
        ("pre_lnorm", "YES", True),
        ("tie_weight", "False", False),
        ("device_target", "ascend", "Ascend"),
        ("train_url", Path("a b"), "a b"),
        ("train_url", "~/run", str(Path.home() / "run")),
        ("stop_step", "None", None),
        ("cutoffs", "500,2000", (500, 2000)),
        ("cutoffs", "[500, 2000]", (500, 2000)),
        ("cutoffs", np.array([500, 2000]), (500, 2000)),
        ("cutoffs", 500, (500,)),
        ("cutoffs", "", ()),
    ],
)
def test_values_take_the_schemas_type(name, given, expected):
    value = getattr(load_config(**{name: given}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(("n_layer", bad) for bad in (2.5, True, "two", None, [2], 0, "1e999999999", "nan")),
        *(("lr", bad) for bad in ("inf", float("nan"), "0,001", True, -1)),
        ("pre_lnorm", "maybe"),
        ("optim", "adan"),
        ("train_url", ""),
        ("train_url", "a\0b"),
        ("cutoffs", {"a": 1}),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, given):
    with pytest.raises(InputError, match=f"^{name} "):
        load_config(**{name: given})


@pytest.mark.parametrize("given", [{"n_layer": "2"}, {"n_layer": True}, {"fp16": 1}, {"seed": None}, {"cutoffs": [5]}])
def test_config_itself_takes_only_exact_types(given):
    with pytest.raises(InputError, match=f"^{next(iter(given))} is"):
        Config(**given)


def test_a_config_cannot_change():
    with pytest.raises(FrozenInstanceError):
        Config().lr = 1.0


def test_an_unknown_key_or_preset_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean warmup_step"):
        load_config(warmup_steps=5)
    with pytest.raises(InputError, match="Did you mean enwik8_large"):
        load_config("enwiki8_large")
    with pytest.raises(InputError, match="comes from the corpus"):
        load_config(n_token=5)


def test_a_corpus_file_does_not_hide_the_preset_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("enwik8").write_text("<mediawiki>")
    assert load_config("enwik8") == load_config("enwik8_base")


def test_an_override_resets_what_it_makes_idle():
    sgd = load_config(optim="sgd", mom=0.9)
    assert load_config(sgd, optim="adam") == Config()
    assert load_config("wt103_large", adaptive=False).div_val == 1
    absolute = load_config("enwik8", attn_type=3, mem_len=0, tgt_len=16, eval_tgt_len=16)
    assert (absolute.test_tgt_len, absolute.test_mem_len, absolute.test_same_length) == (None, None, None)
    with pytest.raises(InputError, match="mom has no effect"):
        load_config(sgd, optim="adam", mom=0.8)


def test_cutoffs_imply_adaptive_and_replace_inherited_clusters():
    plain = load_config(adaptive=False, tie_projs=[False])
    assert load_config(plain, adaptive=True).tie_projs == ()
    clustered = load_config(plain, cutoffs=[5, 9])
    assert (clustered.adaptive, clustered.tie_projs) == (True, ())
    tied = load_config(clustered, tie_projs="false,true,false")
    assert load_config(tied, cutoffs=[6, 9]).tie_projs == (False, True, False)


@pytest.mark.parametrize("preset", presets())
def test_stored_settings_load_back_equal(preset, tmp_path):
    config = load_config(preset, cutoffs=[5, 9], eta_min=1e-6)
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_to_dict(config)))
    assert load_config(tmp_path / "config.yaml") == config


def test_older_stored_settings_take_defaults_and_newer_ones_are_refused():
    assert config_from_dict({"n_layer": 2}) == Config(n_layer=2)
    with pytest.raises(InputError, match=r"n_expert.*Upgrade"):
        config_from_dict({"n_expert": 2})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://KEY:SECRET@bucket/run", "s3://bucket/run"),
        ("s3://KEY:12/SE@CRET@bucket/run", "s3://bucket/run"),
        ("https://TOKEN@host:9000/a?X-Amz-Signature=SECRET&b=1", "https://host:9000/a"),
        ("Cannot read 'https://host/a?sig=SECRET': gone. Why?", "Cannot read 'https://host/a': gone. Why?"),
        ("from ftp://a:b@x/1 to ftp://c:d@y/2.", "from ftp://x/1 to ftp://y/2."),
        ("runs/me@home and s3://bucket/me@home", "runs/me@home and s3://bucket/me@home"),
    ],
)
def test_redact_hides_secrets_and_nothing_else(text, expected):
    assert redact(text) == expected


def test_stored_settings_hold_no_secret():
    assert config_to_dict(load_config(train_url="s3://KEY:SECRET@bucket/run"))["train_url"] == "s3://bucket/run"


def test_any_settings_give_a_storable_config_or_an_input_error():
    draw = random.Random(0)
    values = [None, "", -1, 0, 1, 2, 3, 64, 0.5, "1e-3", "nan", True, "false", [], [4, 8], [[1]], {}, b"x", "\ud800"]
    accepted = 0
    for _ in range(1500):
        names = draw.sample(list(SETTINGS), draw.randint(1, 3))
        try:
            config = load_config(**{name: draw.choice(SETTINGS[name].rule.choices or values) for name in names})
        except InputError:
            continue
        accepted += 1
        assert config_from_dict(json.loads(json.dumps(config_to_dict(config), allow_nan=False))) == config
    assert accepted > 150
