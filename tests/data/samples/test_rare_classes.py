from collections import Counter
from unittest import mock

import pytest

from retina_plugin.data.samples.rare_classes import RareClassSampler


class Labels(list):
    def get_data_info(self, index):
        return dict(instances=[dict(bbox_label=abs(n), ignore_flag=n < 0) for n in self[index]])


# Class 1 is in 16 images, 2 in 4 and 3 in 1. A negative label is an ignore region.
DATA = Labels([[1, 1]] * 11 + [[1, -3]] + [[1, 2]] * 4 + [[3], []])


def epoch(number, **settings):
    sampler = RareClassSampler(DATA, seed=1, **settings)
    sampler.set_epoch(number)
    return list(sampler)


def test_an_image_is_drawn_by_the_root_of_its_rarest_classs_rarity_up_to_a_limit():
    epochs = [epoch(number) for number in range(300)]
    assert {len(each) for each in epochs} == {18} and epochs[0] == epoch(0) != epochs[1]
    counts, weights = Counter(sum(epochs, [])), [1] * 12 + [2] * 4 + [3, 1]
    expected = [300 * 18 * weight / sum(weights) for weight in weights]
    assert [counts[index] for index in range(18)] == pytest.approx(expected, rel=0.1)


def test_with_even_classes_an_epoch_has_each_image_once():
    assert sorted(epoch(0, most=1)) == epoch(0, shuffle=False) == list(range(18))


def test_ranks_share_out_one_epoch():
    shares = []
    for rank in range(2):
        with mock.patch('mmengine.dataset.sampler.get_dist_info', return_value=(rank, 2)):
            shares.append(epoch(0))
    assert shares == [epoch(0)[0::2], epoch(0)[1::2]]
