import pytest

from cluster import login_node, slurm_cluster


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as found:
        yield found


@pytest.fixture
def slurm(cluster, tmp_path):
    with login_node(cluster[1], tmp_path) as command:
        yield command
