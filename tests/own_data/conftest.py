import pytest

import gsl_models as gm

from . import samples


@pytest.fixture(scope="package")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    return samples.write(path, [samples.HEADER, *samples.rows()])


@pytest.fixture(scope="package")
def fitted(table):
    return gm.fit_table(table, "kind", epochs=20, device="cpu")
