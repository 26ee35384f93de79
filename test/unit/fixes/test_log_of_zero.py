"""logsumexp and logaddexp of infinities."""
from math import inf, log, nan
import numpy as np
import pytest
from tinygrad import Tensor

FORMS = {"logsumexp": lambda x: x.logsumexp(1), "logaddexp": lambda x: x[:, 0].logaddexp(x[:, 1])}
pytestmark = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)

def test_values(form):
  x = Tensor([[-inf, -inf], [inf, 1], [1, inf], [inf, inf], [-inf, inf], [-inf, 3], [nan, -inf], [1, nan], [1000, 1000]])
  np.testing.assert_allclose(form(x).tolist(), [-inf, inf, inf, inf, inf, 3, nan, nan, 1000 + log(2)], rtol=1e-6)

@pytest.mark.parametrize("weight", [0., 1.])
def test_gradient(form, weight):
  x = Tensor([[-inf, -inf], [-inf, 3], [2, 2]])
  np.testing.assert_allclose(form(x).gradient(x, gradient=Tensor([weight, 1, 1]))[0].tolist(), [[0, 0], [0, 1], [.5, .5]], atol=1e-6)
