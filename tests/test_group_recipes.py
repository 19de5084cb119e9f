"""The recipes of docs/groups.md, against statsmodels on its own data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from .test_docs import BLOCK, ROOT

datasets = pytest.importorskip("statsmodels.datasets")


@pytest.fixture(scope="module")
def recipes():
    namespace = {}
    for code in BLOCK.findall((ROOT / "docs/groups.md").read_text())[:2]:
        exec(code, namespace)
    return namespace


def test_conditional_logit(recipes):
    from statsmodels.discrete.conditional_models import ConditionalLogit

    data = datasets.modechoice.load_pandas().data.sample(frac=1, random_state=0)
    data = data[(data.choice == 1) | (np.arange(len(data)) % 5 > 0)]  # ragged choice sets
    data = data[data.groupby("individual").choice.transform("size") > 1]
    features = data[["ttme", "invc", "invt", "gc"]].to_numpy() / 50
    chooser, chosen = data.individual.to_numpy(int) * 1_000_003, data.choice.to_numpy()
    model = ConditionalLogit(chosen, features, groups=chooser)
    beta = recipes["fit"](recipes["choice_loss"], features, chooser, chosen)
    assert_allclose(beta, model.fit(method="newton", disp=False).params, 1e-6)
    assert_allclose(recipes["choice_loss"](beta, features, chooser, chosen), -model.loglike(beta))


def test_cox_regression(recipes):
    from statsmodels.duration.hazard_regression import PHReg

    data = datasets.heart.load_pandas().data
    age = (data.age.to_numpy() - 45) / 10
    features, event = np.stack([age, age**2], 1), data.censors.to_numpy()
    for time in data.survival.to_numpy(), data.survival.to_numpy() // 30 + 1:  # months have ties
        expected = PHReg(time, features, event, ties="breslow").fit().params
        assert_allclose(recipes["fit_cox"](features, time, event), expected, 1e-6)
