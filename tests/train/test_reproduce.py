from pathlib import Path

import pytest

from cnnbench import storage
from cnnbench.presets import EXPERIMENTS, LENET_RECIPE
from cnnbench.records import Data, Epoch, Machine, Profile, Run, Settings, Training
from cnnbench.report import formats, training

pytestmark = pytest.mark.usefixtures("quick")


def test_a_dry_run_needs_no_data_and_writes_nothing(cli):
    done = cli("reproduce lenet-mnist --dry-run --only cs,*sep-hv --format csv")
    assert [(row["network"], row["epochs"]) for row in done.rows] == [
        (name, "150") for name in ("lenet-cs", "lenet-sep-hv", "lenet-cs-sep-hv")
    ]
    assert all(float(row["total_s"]) > 150 * float(row["epoch_s"]) > 0 for row in done.rows)
    assert list(Path().iterdir()) == []


def test_only_names_what_there_is(cli):
    done = cli("reproduce comb-ablation --dry-run --only d9")
    assert done.status == 2
    assert all(name in done.err for name in ("d8w64-standard,", "d8w64-standard-x0.71", "d16w64-comb-post"))


def test_a_cut_down_run_is_labelled_and_resumes(cli):
    command = "reproduce lenet-mnist --data sample --epochs 1 --seeds 1 --only standard,cs --device cpu"
    done = cli(command)
    assert "Left to run" in done.err
    assert "not a reproduction" in done.out
    first = storage.load(Path("runs/lenet-mnist/profile.json"))
    assert first.trainings[0].fusion.same_predictions == 1000
    rows = cli(command + " --resume --format csv").rows
    assert [row["differs_from_paper"] for row in rows] == ["mnist-sample, 1 of 25 epochs, 1 of 6 runs"] * 2
    assert storage.load(Path("runs/lenet-mnist/profile.json")).trainings[1].runs == first.trainings[1].runs


def report(errors, data=Data("mnist", 60_000, 10_000, 10, (1, 32, 32), True, None, "")):  # noqa: B008
    def trained(network):
        runs = [Run(0, [Epoch(0.1, 0.1, error, 1.0)] * 25, 0.1) for error in errors.get(network.filter, [1.0] * 6)]
        return Training(network, LENET_RECIPE, data, Settings("cpu", "", 1, False, 1), "", 1, 1, 1, 1, None, runs)

    trainings = [trained(network) for network in EXPERIMENTS["lenet-mnist"].networks]
    profile = Profile("reproduce", "", Machine("", 1, 1, "", "", "", {}), trainings=trainings, experiment="lenet-mnist")
    return formats.to_markdown(training.document(profile))


def test_only_the_full_protocol_on_the_full_data_meets_the_papers_errors():
    assert all(text in report({}) for text in ("The full protocol", "1.28", "1.61"))
    assert "30 runs, not 6" in report({"cs": [1.0] * 30})
    assert "1.28" not in report({}, Data("mnist", 60_000, 10_000, 10, (1, 64, 64), True, None, ""))
    subset = report({}, Data("mnist-subset", 600, 100, 10, (1, 32, 32), False, None, ""))
    assert "not a reproduction" in subset
    assert "1.28" not in subset


def test_a_difference_within_the_noise_is_called_that():
    text = report({"standard": [1.0, 1.2, 1.1], "cs": [1.1, 1.3, 1.2], "sep-hv": [2.0, 2.1, 2.2], "sep-vh": [3.0]})
    assert "lenet-cs against lenet-standard: +0.10 points of test error, within the noise (0.23)" in text
    assert "lenet-sep-hv against lenet-standard: +1.00 points of test error, beyond the noise (0.23)" in text
    assert "one run cannot show how seeds vary" in text


def test_every_experiment_has_its_standard_networks():
    for experiment in EXPERIMENTS.values():
        compared = experiment.rivals or experiment.networks
        assert {network.baseline for network in compared} <= set(experiment.networks)
