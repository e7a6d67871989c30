import pytest

from datalayer import DataLayer
from tests.pairs import VOCAB_SIZE, random_pairs, write_pairs

PAIRS = random_pairs(60)


@pytest.fixture
def params(tmp_path):
    write_pairs(tmp_path / "train-0", PAIRS)
    return {"data_dir": str(tmp_path), "file_pattern": "train-*", "batch_size": 200}


def settings_of(params, *names, **changes):
    settings = DataLayer.from_params(params | changes).settings
    return [getattr(settings, name) for name in names]


def test_the_defaults_are_those_of_openseq2seq(params):
    names = "mode", "max_tokens", "batch_size", "pad_to_multiple", "epochs"
    assert settings_of(params, *names) == ["train", 200, None, 1, 1]


@pytest.mark.parametrize(
    ("change", "name", "value"),
    [
        ({"batch_in_tokens": False}, "batch_size", 200),
        ({"batch_in_tokens": False}, "max_tokens", None),
        ({"pad_data_to_eight": True}, "pad_to_multiple", 8),
        ({"m_padding": True}, "pad_to_multiple", 8),
        ({"repeat": 3}, "epochs", 3),
        ({"repeat": -1}, "epochs", None),
        ({"repeat": None}, "epochs", None),
        ({"shuffle": False}, "shuffle", False),
        ({"num_cpu_cores": 3}, "threads", 3),
        ({"mode": "infer", "delimiter": " ", "dtype": "mixed"}, "mode", "infer"),
    ],
)
def test_a_parameter_becomes_its_setting(params, change, name, value):
    assert settings_of(params, name, **change) == [value]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_longer_pairs_are_filtered_out(params, mode):
    layer = DataLayer.from_params(params | {"mode": mode, "max_length": 12}, 2, 1)
    assert layer.get_size_in_samples() == sum(max(map(len, pair)) <= 12 for pair in PAIRS)
    assert (layer.settings.num_workers, layer.settings.worker_id) == (2, 1)


def test_inference_drops_nothing_unless_told_to(params):
    params |= {"mode": "infer", "max_length": 12}
    with pytest.raises(ValueError, match="overlong"):
        DataLayer.from_params(params)
    assert DataLayer.from_params(params, overlong="truncate").get_size_in_samples() == len(PAIRS)


def test_vocabulary_sizes_are_added_to_a_copy(params, tmp_path):
    assert DataLayer.from_params(params).params["tgt_vocab_size"] == VOCAB_SIZE
    for key, size in (("src", 43), ("tgt", 51)):
        (tmp_path / key).write_text("".join(f"w{n}\t9\n" for n in range(size)))
    params["src_vocab_file"] = str(tmp_path / "src")
    given = dict(params)
    sizes = {"src_vocab_size": 43, "tgt_vocab_size": 43}
    assert DataLayer.from_params(params).params == {**given, **sizes, "mode": "train"}
    assert params == given
    params["tgt_vocab_file"] = str(tmp_path / "tgt")
    assert DataLayer.from_params(params).replace(seed=1).params["tgt_vocab_size"] == 51


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_lenght": 5}, "'max_lenght'. Did you mean 'max_length'"),
        ({"batch_size": None}, "'batch_size' is required"),
        ({"batch_in_tokens": "false"}, "True or False, not 'false'"),
        ({"m_padding": True, "pad_data_to_eight": False}, "disagree"),
    ],
)
def test_bad_parameters_are_refused(params, change, message):
    with pytest.raises(ValueError, match=message):
        DataLayer.from_params(params | change)
