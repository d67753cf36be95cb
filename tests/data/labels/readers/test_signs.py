import pytest
from helpers.datasets import write, write_image

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

CREATE_ML = '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 9}}]}]'
VIA_TABLE = (
    'filename,file_size,region_id,region_shape_attributes,region_attributes,n\na.jpg,9,0,{},{},1'
)


@pytest.mark.parametrize(
    ('name', 'text', 'message'),
    [
        ('_annotations.json', CREATE_ML, 'CreateML.*as COCO'),
        ('via.json', '{"a.jpg9": {"regions": [{"shape_attributes": {}}]}}', 'VIA'),
        ('via.csv', VIA_TABLE, 'VIA'),
        ('labelTxt/a.txt', 'gsd:0.1\n2 2 2 5 5 5 5 2 ship 0\n', 'DOTA'),
        ('label_2/a.txt', 'Car 0.00 0 -1.5 20 20 50 50 0 0 0 0 0 0 0\n', 'KITTI'),
        ('train.tfrecord', '', 'TFRecord'),
        ('export.zip', 'PK', 'Unpack'),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, text, message):
    write_image(tmp_path / 'a.jpg')
    for path in (write(tmp_path / name, text), tmp_path):
        with pytest.raises(UserError, match=f'{name} is .*{message}'):
            load_data(path)
