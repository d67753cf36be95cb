import pytest
import torch
from mmengine.dataset import pseudo_collate

from retina_plugin.evaluation.loops import runs_of_one_size

WIDTHS = [4, 4, 6, 4]


@pytest.mark.parametrize('views', [None, 2])
def test_a_batch_is_split_where_the_size_changes(views):
    def collated(numbers):
        items = [dict(inputs=torch.full((3, 2, WIDTHS[n]), n), data_samples=n) for n in numbers]
        if views:
            items = [{key: [value] * views for key, value in item.items()} for item in items]
        return pseudo_collate(items)

    parts = list(runs_of_one_size(collated(range(4))))
    torch.testing.assert_close(parts, [collated([0, 1]), collated([2]), collated([3])])
