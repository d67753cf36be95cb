import base64
import json

import pytest
from helpers.datasets import SIZE, TRAIN, found, scene_of, write, write_image, write_images

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

CAT, DOG = ('cat', 8, 16, 40, 32), ('dog', 20, 8, 60, 48)
SIZED = dict(original_width=SIZE[0], original_height=SIZE[1])


def value(name, x1, y1, x2, y2, rotation=0):
    x, y = 100 / SIZE[0], 100 / SIZE[1]
    place = dict(x=x1 * x, y=y1 * y, width=(x2 - x1) * x, height=(y2 - y1) * y, rotation=rotation)
    return dict(place, rectanglelabels=[name])


def answer(*values, **more):
    # An accepted prediction keeps the model's score.
    parts = [dict(SIZED, to_name='image', value=one, score=0.4) for one in values]
    return dict(completed_by=1, result=parts, **more)


def task(image, *annotations, **more):
    return dict(id=7, data=dict(image=image), annotations=annotations, **more)


def save(folder, *tasks):
    return write(folder / 'project-1-at-2026.json', json.dumps(tasks))


def test_both_exports_give_the_same_boxes_and_leave_out_what_nobody_did(tmp_path):
    write_images(tmp_path, {**TRAIN, 'new': []})
    full, short = [task('new.jpg')], [dict(image='new.jpg', id=9, annotation_id=None)]
    for stem, boxes in TRAIN.items():
        url, values = f'/data/upload/1/0a1b2c3d-{stem}.jpg', [value(*box) for box in boxes]
        full.append(task(url, answer(*values)))
        label = dict(label=[{**one, **SIZED} for one in values]) if values else {}
        short.append(dict(image=url, id=1, annotation_id=1, **label))
    for tasks in (full, short):
        for path in (save(tmp_path, *tasks), tmp_path):
            data = load_data(path)
            assert data.format == 'label-studio' and scene_of(data, 'all') == TRAIN
            assert (data.splits['all'].boxes.score == 1).all()
            assert found(data.findings, 'unlabelled_task').startswith('new.jpg')


@pytest.mark.parametrize(
    ('url', 'name'),
    [
        ('/data/upload/3/0a1b2c3d-my_cat_1.jpg', 'my cat (1).jpg'),
        ('/data/upload/3/0a1b2c3d-cat.jpg', '0a1b2c3d-cat.jpg'),
        ('/data/local-files/?d=home/me/pets/a%20%231.jpg', 'pets/a #1.jpg'),
        ('/data/local-files/?d=pets%5Ccat.jpg', 'pets/cat.jpg'),
        ('https://example.invalid/pets/%C3%A9.jpg?signature=1', 'é.jpg'),
        ('s3://bucket/pets/cat.jpg', 'cat.jpg'),
        (
            f'/tasks/7/resolve/?fileuri={base64.urlsafe_b64encode(b"gs://b/c.jpg").decode()}',
            'c.jpg',
        ),
        ('100%25 #1.jpg', '100%25 #1.jpg'),
    ],
)
def test_an_image_is_found_from_its_address(tmp_path, url, name):
    image = write_image(tmp_path / 'images' / name)
    data = load_data(save(tmp_path, task(url, answer(value(*CAT)))))
    assert data.splits['all'].images.path.tolist() == [str(image)]


def test_one_submitted_answer_counts_for_each_image(tmp_path):
    write_images(tmp_path, 'abcde')
    cat, dog = value(*CAT), value(*DOG)
    early, late = dict(updated_at='2026-01-01T10:00:00Z'), dict(updated_at='2026-01-02T10:00:00Z')
    tasks = [
        task('a.jpg', answer(cat, **late), answer(dog, **early)),
        task('b.jpg', answer(cat, **late), answer(dog, ground_truth=True, **early)),
        task('c.jpg', answer(was_cancelled=True, **late), answer(dog, **early)),
        task('d.jpg', answer(was_cancelled=True)),
        task('e.jpg', drafts=[answer(cat)], predictions=[answer(cat)]),
    ]
    data = load_data(save(tmp_path, *tasks))
    assert scene_of(data, 'all') == {'a': [CAT], 'b': [DOG], 'c': [DOG]}
    assert found(data.findings, 'rival_annotations').count('one of 2') == 2
    assert found(data.findings, 'unlabelled_task').count('.jpg') == 2


def test_each_shape_gives_the_box_around_it(tmp_path):
    write_image(tmp_path / 'a.jpg')
    bare = {key: one for key, one in value(*DOG).items() if key != 'rectanglelabels'}
    values = [
        value('cat', 40, 8, 70, 18, rotation=90),  # It swings down and to the left of (40, 8).
        dict(points=[[10, 25], [50, 25], [25, 50]], polygonlabels=['cat']),
        dict(x=50, y=50, radiusX=25, radiusY=12.5, rotation=90, ellipselabels=['cat']),
        bare,  # <Rectangle> and <Labels> each repeat the region.
        dict(bare, labels=['dog']),
        dict(x=5, y=5, width=1, keypointlabels=['nose']),
        dict(choices=['indoors']),
    ]
    data = load_data(save(tmp_path, task('a.jpg', answer(*values))))
    boxes = [('cat', 30, 8, 40, 38), CAT, ('cat', 32, 12, 48, 52), DOG]
    assert scene_of(data, 'all') == {'a': boxes}
    assert found(data.findings, 'boxless_object').endswith('task 7, region 5')


@pytest.mark.parametrize(
    ('tasks', 'message'),
    [
        ([dict(data=dict(image='a.jpg'), predictions=[answer(value(*CAT))])], 'Nobody has'),
        ([dict(data=dict(video='a.mp4'), annotations=[answer()])], 'expected one image'),
        ([task('a.jpg', answer(dict(value(*CAT), x='left')))], 'task 7, region 1: expected'),
        ([task('a.jpg', answer()), 'note'], 'entry 2 is not a task'),
        ([task(f'/data/upload/1/0000000{n}-a.jpg', answer()) for n in (1, 2)], 'both uploaded'),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, tasks, message):
    write_image(tmp_path / 'a.jpg')
    with pytest.raises(UserError, match=message):
        load_data(save(tmp_path, *tasks))
